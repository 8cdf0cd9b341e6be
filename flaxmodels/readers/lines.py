"""Text files as people save them, read as a stream."""

import codecs
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

import charset_normalizer

from flaxmodels.errors import UserError
from flaxmodels.io.paths import Location, as_path

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 4 << 20
# Old code pages cannot be told apart by a few accents, so only the most common one is offered.
_NO_TEXT = "not text in one of UTF-8, UTF-16 and Windows-1252 throughout. Save it as UTF-8."
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_lines(path: Location, to_end: bool = False) -> Iterator[str]:
    """Yields the lines of the file `path` as `decode_lines` does. `-` is standard input."""
    if os.fspath(path) == "-":
        yield from decode_lines(sys.stdin.buffer, "standard input", to_end)
        return
    with opened(path) as file:
        yield from decode_lines(file, os.fspath(path), to_end)


def opened(path: Location) -> IO[bytes]:
    """Opens the file `path` to read its bytes."""
    try:
        return as_path(path).open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or 'No such file'}.") from error


def decode_lines(stream: IO[bytes], name: str, to_end: bool = False) -> Iterator[str]:
    """Yields each line of a binary `stream`, without LF, CRLF or CR. Errors call it `name`.

    With `to_end` an empty line follows a final line end, so that joining them loses nothing.
    """
    block = _first_block(stream)
    encoding = _encoding(block, name)
    number, line = 0, "\n"
    binary: Any = _Rewound(block.removeprefix(codecs.BOM_UTF8), stream)
    try:
        for line in io.TextIOWrapper(binary, encoding):
            number += 1
            yield line.removesuffix("\n")
    except UnicodeDecodeError as error:
        number += error.object[: error.start].count(b"\n") + 1
        raise UserError(f"{name}, line {number}: {_NO_TEXT}") from error
    if to_end and line.endswith("\n"):
        yield ""


class _Rewound(io.BufferedIOBase):
    """Reads a stream from its start again, though it may be a pipe, and leaves it open."""

    def __init__(self, block: bytes, rest: IO[bytes]) -> None:
        self._block, self._rest = io.BytesIO(block), rest

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        return self._block.read(size) or self._rest.read(size)


def _first_block(stream: IO[bytes]) -> bytes:
    """Reads the start of the stream, up to a whole character: an ASCII byte, 4-aligned."""
    block = bytearray(stream.read(_BLOCK_BYTES))
    while block[-1:] >= b"\x80" and len(block) < 2 * _BLOCK_BYTES and (more := stream.read(4)):
        block += more
    return bytes(block)


def _encoding(block: bytes, name: str) -> str:
    """Returns the library's choice, unless that would garble the text."""
    matches = charset_normalizer.from_bytes(
        block, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    encoding = match.encoding if (match := matches.best()) is not None else "utf_8"
    if b"\0" in block[:2] and encoding != "utf_32":  # UTF-16 without its mark passes for UTF-8.
        raise UserError(f"{name} is {_NO_TEXT}")
    if encoding == "cp1252":
        text = block.decode("utf-8", "ignore")
        # Damaged UTF-8 passes for Windows-1252, but has more valid characters than chance gives.
        if 10 * (len(text) - len(text.encode("ascii", "ignore"))) > len(block) - len(text.encode()):
            return "utf_8"
        logger.warning(f"{name} is read as Windows-1252. If it is not, save it as UTF-8.")
    return encoding
