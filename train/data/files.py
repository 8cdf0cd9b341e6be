"""Reads and writes files on disk or in a bucket."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

import fsspec
from etils import epath

from flaxmodels.configs.errors import UserError
from flaxmodels.convert.folders import as_path, in_bucket

PARTIAL = ".partial-"
# A read from a bucket is mostly waiting.
READ_THREADS = 64


def absolute(location: str | os.PathLike[str]) -> epath.Path:
    path = as_path(location)
    return path if in_bucket(path) else path.resolve()


class RangedFile:
    """Reads parts of a file from any thread. It holds no descriptor, buffer or mapped page."""

    def __init__(self, path: epath.Path) -> None:
        self.name = os.fspath(path)
        self._bucket = fsspec.core.url_to_fs(self.name)[0] if in_bucket(path) else None
        try:
            self.size = path.stat().length
        except FileNotFoundError as error:
            raise UserError(f"{path} is missing.") from error

    def read(self, start: int, size: int) -> bytes:
        if self._bucket:
            data = self._bucket.cat_file(self.name, start=start, end=start + size) if size else b""
        else:
            descriptor = os.open(self.name, os.O_RDONLY)
            try:
                data = os.pread(descriptor, size, start)
            finally:
                os.close(descriptor)
        if len(data) != size:
            raise UserError(f"{self.name} is cut short: it ends before byte {start + size}.")
        return data


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[IO[Any]]:
    """A binary file that takes the place of `path` once it is whole."""
    partial = path.parent / f"{PARTIAL}{path.name}-{uuid.uuid4().hex}"
    try:
        with partial.open("wb") as file:
            yield file
            if not in_bucket(path):
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: epath.Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)
