"""Text files as people save them, read as a stream."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

import charset_normalizer
from etils import epath

from flaxmodels.configs.errors import UserError

_BLOCK_BYTES = 4 << 20
# Old code pages cannot be told apart by a few accents, so only the most common one is offered.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Every line of a file, without its line end. `-` is standard input."""
    if os.fspath(path) == "-":
        yield from decode_lines(sys.stdin.buffer, "standard input")
        return
    try:
        file = epath.Path(path).expanduser().open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or 'No such file'}.") from error
    with file:
        yield from decode_lines(file, os.fspath(path))


def decode_lines(stream: IO[Any], name: str) -> Iterator[str]:
    """Every line of a binary stream, without LF, CRLF or CR. Errors call the stream `name`."""
    block = _first_block(stream)
    encoding = _encoding(block, name)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    lines_read = 0
    unfinished: list[str] = []
    for_first_block = "\ufeff"
    while True:
        try:
            text = decoder.decode(block, final=not block).removeprefix(for_first_block)
        except UnicodeDecodeError as error:
            line = lines_read + error.object[: error.start].count(b"\n") + 1
            raise UserError(
                f"{name}, line {line}: not {encoding} like the lines above. Save it as UTF-8."
            ) from error
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
        unfinished.append(rest)
        yield from lines
        if not block:
            break
        lines_read += len(lines)
        block, for_first_block = stream.read(_BLOCK_BYTES), ""
    if last := "".join(unfinished):
        yield last


def _first_block(stream: IO[bytes]) -> bytes:
    """The start of the stream, ending with a whole character: on an ASCII byte, 4-aligned."""
    block = bytearray(stream.read(_BLOCK_BYTES))
    while block[-1:] >= b"\x80" and len(block) < 2 * _BLOCK_BYTES and (more := stream.read(4)):
        block += more
    return bytes(block)


def _encoding(block: bytes, name: str) -> str:
    matches = charset_normalizer.from_bytes(
        block, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    if (match := matches.best()) is None:
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return match.encoding
