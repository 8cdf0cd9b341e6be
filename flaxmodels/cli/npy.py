"""Writes a stream of vectors as a .npy file, without holding them in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from flaxmodels.io.writing import new_file


def write_rows(path: Path, rows: Iterable[np.ndarray], overwrite: bool = False) -> tuple[int, int]:
    """Writes float32 rows of one width, and returns the shape. The file appears when whole."""
    count = width = 0
    with new_file(path, ".npy", overwrite) as file:
        for row in rows:
            if not count:
                width = len(row)
                _write_header(file, count, width)
            file.write(row.astype("<f4").tobytes())
            count += 1
        _write_header(file, count, width)
    return count, width


def _write_header(file: IO[bytes], *shape: int) -> None:
    """NumPy pads a header so that the count of rows can grow in place."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
