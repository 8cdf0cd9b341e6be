"""A result in one file, which appears when it is whole and replaces another only on request."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from flaxmodels.errors import UserError


def check_new_file(path: Path, suffix: str, overwrite: bool) -> None:
    """Refuses what `new_file` would, so that a command can do that before its work."""
    try:
        if path.suffix.lower() != suffix or path.is_dir():
            raise UserError(f"Cannot write {path}: name a {suffix} file.")
        if not path.parent.is_dir():
            raise UserError(f"Cannot write {path}: there is no folder {path.parent}.")
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Name another place.") from error
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Give a new name, or replace it with --overwrite.")


@contextlib.contextmanager
def new_file(path: Path, suffix: str, overwrite: bool) -> Iterator[IO[bytes]]:
    """Opens a hidden file, which becomes `path` if the block ends without an error."""
    check_new_file(path, suffix, overwrite)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        check_new_file(path, suffix, overwrite)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
