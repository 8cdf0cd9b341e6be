"""Reads and writes files on disk or in a bucket."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

import fsspec
import pydantic
from etils import epath

from flaxmodels.convert.folders import as_path, in_bucket
from flaxmodels.errors import UserError

PARTIAL = ".partial-"
# A read from a bucket is mostly waiting.
READ_THREADS = 64
REMAKE = "Restore the store, or tokenize its text again."


def absolute(location: str | os.PathLike[str]) -> epath.Path:
    path = as_path(location)
    return path if in_bucket(path) else path.resolve()


def make_folder(folder: epath.Path) -> bool:
    """Whether the folder is new."""
    try:
        if not (is_new := not folder.exists()) and not folder.is_dir():
            raise UserError(f"{folder} is a file. Give a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror or error}.") from error
    return is_new


def read_json(path: epath.Path, kind: Any = Any) -> Any:
    """A JSON file of ours, as the type `kind`."""
    try:
        return pydantic.TypeAdapter(kind).validate_json(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"{path} is missing. Restore it, or give a new out.") from error
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UserError(f"{path} is damaged: {reason}. Restore it, or give a new out.") from error


class RangedFile:
    """Reads parts of a file from any thread. It holds no descriptor, buffer or mapped page."""

    def __init__(self, path: epath.Path) -> None:
        self.name = os.fspath(path)
        self._bucket = fsspec.core.url_to_fs(self.name)[0] if in_bucket(path) else None
        try:
            self.size = path.stat().length
        except FileNotFoundError as error:
            raise UserError(f"{path} is missing. {REMAKE}") from error

    def read(self, start: int, size: int) -> bytes:
        if not size or start + size > self.size:
            data = b""
        elif self._bucket:
            data = self._bucket.cat_file(self.name, start=start, end=start + size)
        else:
            descriptor = os.open(self.name, os.O_RDONLY)
            try:
                data = os.pread(descriptor, size, start)
            finally:
                os.close(descriptor)
        if len(data) != size:
            raise UserError(
                f"{self.name} is cut short: it ends before byte {start + size}. {REMAKE}"
            )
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
