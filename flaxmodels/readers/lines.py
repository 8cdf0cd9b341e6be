"""Text files as people save them, read as a stream."""

import codecs
import io
import math
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

import charset_normalizer

from flaxmodels.errors import UserError
from flaxmodels.io.paths import as_path

_BLOCK_BYTES = 4 << 20
# The encodings in order of preference, and how garbled a text may look in each. Bytes are seldom
# valid UTF-8 by chance, UTF-16 and UTF-32 need their byte-order mark, and old code pages cannot be
# told apart by a few accents, so only the most common one is offered.
_MOST_CHAOS = {"utf_8": math.inf, "utf_16": math.inf, "utf_32": math.inf, "cp1252": 0.2}


def read_lines(path: str | os.PathLike[str], to_end: bool = False) -> Iterator[str]:
    """Every line of a file, without its line end. `-` is standard input. See `decode_lines`."""
    if os.fspath(path) == "-":
        yield from decode_lines(sys.stdin.buffer, "standard input", to_end)
        return
    with opened(path) as file:
        yield from decode_lines(file, os.fspath(path), to_end)


def opened(path: str | os.PathLike[str]) -> IO[Any]:
    """The file, open to read its bytes."""
    try:
        return as_path(path).open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or 'No such file'}.") from error


def decode_lines(stream: IO[Any], name: str, to_end: bool = False) -> Iterator[str]:
    """Every line of a binary stream, without LF, CRLF or CR. Errors call the stream `name`.

    With `to_end` an empty line follows a final line end, so that joining them loses nothing.
    """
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
                f"{name}, line {line}: not {encoding} like the rest. Save it as UTF-8."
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
    if (last := "".join(unfinished)) or to_end:
        yield last


def _first_block(stream: IO[bytes]) -> bytes:
    """The start of the stream, ending with a whole character: on an ASCII byte, 4-aligned."""
    block = bytearray(stream.read(_BLOCK_BYTES))
    while block[-1:] >= b"\x80" and len(block) < 2 * _BLOCK_BYTES and (more := stream.read(4)):
        block += more
    return bytes(block)


def _encoding(block: bytes, name: str) -> str:
    matches = charset_normalizer.from_bytes(
        block, cp_isolation=list(_MOST_CHAOS), threshold=math.inf, preemptive_behaviour=False
    )
    chaos = {match.encoding: match.chaos for match in matches}
    if b"\0" in block[:2] and "utf_32" not in chaos:  # UTF-16 without its mark passes for UTF-8.
        chaos.clear()
    for encoding, most in _MOST_CHAOS.items():
        if encoding in chaos and chaos[encoding] <= most:
            return "utf_8" if encoding == "cp1252" and _is_damaged_utf8(block) else encoding
    raise UserError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def _is_damaged_utf8(block: bytes) -> bool:
    """Whether too many characters are valid UTF-8 to be chance: a code page would garble them."""
    text = block.decode("utf-8", "ignore")
    valid, stray = len(text) - len(text.encode("ascii", "ignore")), len(block) - len(text.encode())
    return 10 * valid > stray
