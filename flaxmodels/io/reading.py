"""Reads JSON, and parts of large files, from disk or from a bucket."""

import codecs
import os
from typing import Any

import fsspec
import pydantic
from etils import epath

from flaxmodels.errors import UserError
from flaxmodels.io.paths import in_bucket

# A read from a bucket is mostly waiting.
READ_THREADS = 64


def parse_json(
    content: str | bytes,
    label: str,
    kind: Any = dict,
    remedy: str = "Mend it, or download or copy it again.",
) -> Any:
    """Returns the JSON `content` as the type `kind`, or raises an error that calls it `label`.

    Unlike `json`, this parser refuses what no later step can take, such as endless nesting.
    """
    if isinstance(content, bytes):
        content = content.removeprefix(codecs.BOM_UTF8)
    try:
        return pydantic.TypeAdapter(kind).validate_json(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            fault = f"is not valid JSON: {first['ctx']['error']}"
        elif kind in (dict, list):
            fault = f"must hold a JSON {kind.__name__}"
        else:
            fault = f"is damaged: {first['msg']}"
        raise UserError(f"{label} {fault}. {remedy}") from error


def read_json(path: epath.Path, kind: Any = Any) -> Any:
    """Returns the JSON file `path` of a run or a token store, as the type `kind`."""
    remedy = "Restore it, or give a new out."
    try:
        return parse_json(path.read_bytes(), str(path), kind, remedy)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"{path} is missing. {remedy}") from error


def check_version(label: str, found: object, supported: int) -> None:
    """Refuses the file `label` if its format version `found` is later than `supported`."""
    if not isinstance(found, int):
        raise UserError(f"{label} is damaged: its format version is {found!r:.40}. Copy it again.")
    if found > supported:
        raise UserError(
            f"{label} has format version {found}, and this release reads up to {supported}. "
            "Upgrade flaxmodels."
        )


class RangedFile:
    """Reads parts of a file from any thread. It holds no descriptor, buffer or mapped page.

    `remedy` ends the error for a file that is missing or too short.
    """

    def __init__(self, path: epath.Path, remedy: str) -> None:
        self.name, self._remedy = os.fspath(path), remedy
        self._bucket = fsspec.core.url_to_fs(self.name)[0] if in_bucket(path) else None
        try:
            self.size = path.stat().length
        except FileNotFoundError as error:
            raise UserError(f"{path} is missing. {remedy}") from error

    def read(self, start: int, size: int) -> bytes:
        """Returns exactly `size` bytes from the offset `start` on."""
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
            end = start + size
            raise UserError(f"{self.name} is cut short: it ends before byte {end}. {self._remedy}")
        return data
