"""Writes a stream of vectors as a .npy file, without holding them in memory."""

import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from flaxmodels.configs.errors import UserError


def check_destination(path: Path, overwrite: bool = False) -> None:
    if path.suffix != ".npy" or path.is_dir():
        raise UserError(f"Vectors go into a .npy file, which {path} is not.")
    if not path.parent.is_dir():
        raise UserError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Give a new name, or replace it with --overwrite.")


def write_rows(path: Path, rows: Iterable[np.ndarray], overwrite: bool = False) -> tuple[int, int]:
    """Writes float32 rows of one width, and returns the shape. The file appears when whole."""
    check_destination(path, overwrite)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    count = width = 0
    try:
        with partial.open("wb") as file:

            def write_header() -> None:
                # NumPy pads a header so that the count of rows can grow in place.
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
                file.seek(0)
                np.lib.format.write_array_header_1_0(file, header)

            for row in rows:
                if not count:
                    width = len(row)
                    write_header()
                file.write(row.astype("<f4").tobytes())
                count += 1
            write_header()
        check_destination(path, overwrite)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return count, width
