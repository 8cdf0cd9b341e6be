"""Reads documents from text, JSON Lines and Parquet files, in pieces of bounded size."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from flaxmodels.configs.errors import UserError
from flaxmodels.readers import decode_lines, read_lines

# Text, and whether it ends its document.
Piece = tuple[str, bool]

_PIECE_CHARACTERS = 1 << 14
# Tokenizers start a new word at a space after a letter, so a cut there changes no token.
_WORD_START = re.compile(r"(?<=\w) (?=\w)")
_LINE_END = re.compile(r"(?<=\S)\n")
_CODECS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
_JSON_LINES = ("jsonl", "ndjson", "json")
_UNREAD = ("csv", "tsv", "xlsx", "arrow", "zip", "tar", "tgz", "bz2", "xz", "pdf", "docx", "npy")


def read_pieces(path: epath.Path, text_field: str) -> Iterator[Piece]:
    """A text file is one document; a record's `text_field` is one. An empty one is ("", True)."""
    suffixes = path.name.lower().split(".")[1:]
    codec = _CODECS[suffixes.pop()] if suffixes and suffixes[-1] in _CODECS else None
    kind = suffixes[-1] if suffixes else ""
    if kind in _UNREAD:
        raise UserError(f"{path} is not plain text, JSON Lines or Parquet. Convert it to one.")
    if kind == "parquet":
        texts = _parquet_texts(path, text_field)
    else:
        lines = _decompressed_lines(path, codec) if codec else read_lines(path)
        if kind not in _JSON_LINES:
            yield from _pieces(f"\n{line}" if n else line for n, line in enumerate(lines))
            return
        texts = _json_texts(lines, path, text_field)
    for text in texts:
        yield from _pieces([text])


def _pieces(parts: Iterable[str]) -> Iterator[Piece]:
    held: list[str] = []
    size = 0
    for part in parts:
        held.append(part)
        size += len(part)
        if size > 4 * _PIECE_CHARACTERS:
            text, start = "".join(held), 0
            while len(text) - start > 4 * _PIECE_CHARACTERS:
                span = start + _PIECE_CHARACTERS, start + 4 * _PIECE_CHARACTERS
                found = _WORD_START.search(text, *span) or _LINE_END.search(text, *span)
                yield text[start : (start := found.start() if found else span[1])], False
            held, size = [text[start:]], len(text) - start
    yield "".join(held), True


def _decompressed_lines(path: epath.Path, codec: str) -> Iterator[str]:
    import pyarrow

    with path.open("rb") as file:
        try:
            yield from decode_lines(pyarrow.CompressedInputStream(file, codec), str(path))
        except OSError as error:
            raise UserError(f"Cannot read {path} as {codec}: {error}") from error


def _json_texts(lines: Iterable[str], path: epath.Path, text_field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{place}: not a JSON record on one line ({reason}).") from error
        if not isinstance(record, dict):
            raise UserError(f"{place}: a record is a JSON object, not {type(record).__name__}.")
        yield _checked(record[_field(record, text_field, place)], text_field, place)


def _parquet_texts(path: epath.Path, text_field: str) -> Iterator[str]:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            column = _field(table.schema_arrow.names, text_field, str(path))
            batches = table.iter_batches(256, columns=[column], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, 1):
                yield _checked(value, text_field, f"{path}, row {number}")
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {path} as Parquet: {error}") from error


def _field(names: Any, wanted: str, place: str) -> str:
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    if len(alike) != 1:
        raise UserError(
            f"{place}: no field {wanted!r} among {list(names)}. "
            "Name it with data.text_field or --text-field."
        )
    return alike[0]


def _checked(value: Any, name: str, place: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{place}: {name!r} must be text, not {repr(value)[:40]}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place}: {name!r} holds half of a surrogate pair.") from error
    return value
