"""Opens each file of a source in the format that its name gives."""

import itertools
from collections.abc import Iterator

from etils import epath

from flaxmodels.errors import UserError
from flaxmodels.readers.columns import Columns, folded
from flaxmodels.readers.json_files import json_line_records, json_records
from flaxmodels.readers.lines import decode_lines, opened, read_lines
from flaxmodels.readers.parquet import parquet_records
from flaxmodels.readers.sources import DataSource, Split, files_at, locate
from flaxmodels.readers.tables import conll_records, table_records
from flaxmodels.readers.values import DataRow, Record

_CODECS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
_SEPARATORS = {"csv": ",", "tsv": "\t"}
_RECORDS = ("jsonl", "ndjson", "json", "parquet", *_SEPARATORS)
_UNREAD = ("xlsx", "xls", "arrow", "zip", "tar", "tgz", "bz2", "xz", "pdf", "docx", "npy")
_FORMATS = "CSV, TSV, JSON, JSON Lines or Parquet"


def read_records(source: DataSource, *, split: str | None = None) -> Iterator[Record]:
    """Yields the fields of each record in `source`, as they stand in the file."""
    for row in read_rows(source, split, Columns([{}])):
        yield Record(row.fields, row.place)


def read_rows(
    source: DataSource, split: str | None, columns: Columns, plain_text: str | None = None
) -> Iterator[DataRow]:
    """Yields the records of all files in `source`, none of them empty, as `file_rows` does."""
    files = [file for located in locate(source, split) for file in files_at(*located)]
    if not files:
        raise UserError("The list of data files is empty.")
    for path, inside in files:
        row = None
        for row in file_rows(path, columns, inside, plain_text):
            yield row
        if row is None:
            raise UserError(f"{path} holds no records.")


def file_rows(
    path: epath.Path, columns: Columns, split: Split, plain_text: str | None = None
) -> Iterator[DataRow]:
    """Yields the records of the file `path`, with their fields matched to `columns`.

    `plain_text` says what a file of no known format is: "document" for one text, "conll",
    or None for a mistake.
    """
    first: dict[str, str] = {}
    last = None
    for record in _records(path, columns, split, plain_text):
        names = columns.find(tuple(record.fields), record.place)
        # A record that lacks its label must not pass off another field as one.
        for role, name in names.items() if names is not last else ():
            if folded(first.setdefault(role, name)) != folded(name):
                raise UserError(
                    f"{record.place}: no field {first[role]!r}, as earlier records have."
                )
        yield DataRow(record, last := names)


def is_plain_text(path: epath.Path) -> bool:
    """Returns whether the name of `path` shows none of the formats of records."""
    return _format(path)[0] not in _RECORDS


def file_lines(path: epath.Path, to_end: bool = False) -> Iterator[str]:
    """Yields each line of the text file `path`, which may be compressed."""
    _, codec = _format(path)
    if not codec:
        yield from read_lines(path, to_end)
        return
    import pyarrow

    with opened(path) as file:
        try:
            yield from decode_lines(pyarrow.CompressedInputStream(file, codec), str(path), to_end)
        except OSError as error:
            raise UserError(f"Cannot read {path} as {codec}: {error}") from error


def _format(path: epath.Path) -> tuple[str, str | None]:
    suffixes = path.name.lower().split(".")[1:]
    codec = _CODECS[suffixes.pop()] if suffixes and suffixes[-1] in _CODECS else None
    kind = suffixes[-1] if suffixes else ""
    if kind in _UNREAD:
        raise UserError(f"{path} is not plain text, {_FORMATS}. Convert it to one.")
    return kind, codec


def _records(
    path: epath.Path, columns: Columns, split: Split, plain_text: str | None
) -> Iterator[Record]:
    (kind, _), name, lines = _format(path), str(path), file_lines(path)
    if kind == "json":
        return json_records(lines, name, split)
    split.check_none_named(name)
    if kind == "parquet":
        return parquet_records(path, columns)
    if kind in ("jsonl", "ndjson"):
        return json_line_records(lines, name)
    if plain_text == "conll" and kind != "csv" and not (kind == "tsv" and _has_lists(path)):
        return conll_records(lines, name, columns)
    if kind in _SEPARATORS:
        return table_records(lambda: file_lines(path), name, _SEPARATORS[kind], columns)
    if plain_text == "document":
        return iter([Record({"text": "\n".join(file_lines(path, to_end=True))}, name)])
    raise UserError(f"{path} is not named as {_FORMATS}: give it the ending of its format.")


def _has_lists(path: epath.Path) -> bool:
    """Whether a TSV file has a sentence in each row, and not a word as in CoNLL."""
    rows = list(itertools.islice(file_lines(path), 1, 2))
    return any(cell.strip().count(" ") for row in rows for cell in row.split("\t"))
