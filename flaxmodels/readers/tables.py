"""CSV and TSV, and CoNLL's columns of words and tags."""

import collections
import csv
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator

from flaxmodels.errors import UserError
from flaxmodels.readers.columns import Columns, folded
from flaxmodels.readers.values import Cells, Record

_MOST_TITLE_LINES = 10
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
# A lone # is a word, as are hashtags.
_CONLL_COMMENT = re.compile(r"# (\S+ = |id )")

logger = logging.getLogger(__name__)


def table_records(
    lines: Callable[[], Iterable[str]], name: str, separator: str, columns: Columns
) -> Iterator[Record]:
    """Yields the rows under the first line that names the `columns`, and with its separator.

    `lines` opens the file.
    """
    csv.field_size_limit(2**31 - 1)
    numbered = itertools.dropwhile(lambda line: not line[1].strip(), enumerate(lines(), 1))
    if not (top := list(itertools.islice(numbered, _MOST_TITLE_LINES))):
        return
    at, separator, header = _header([line for _, line in top], separator, columns)
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    header = [cell.strip().strip('"') for cell in header]
    if columns.named and all(each.isdigit() for each in columns.named.values()):
        header, at = [str(number) for number in range(len(header))], -1
    if at > 0:
        logger.warning("%s: the lines above the header, line %d, are not read.", name, top[at][0])
    if twice := [cell for cell, count in collections.Counter(header).items() if cell and count > 1]:
        raise UserError(f"{name} has two columns named {twice[0]!r}.")
    columns.find(tuple(header), name)
    least = len(header) - sum(1 for _ in itertools.takewhile("".__eq__, reversed(header)))
    body = itertools.chain(top[at + 1 :], numbered)
    start = top[at][0] if at >= 0 else 0

    @functools.cache
    def quotes_span() -> bool:
        return _quotes_span_lines(itertools.islice(lines(), start, None), name, len(header))

    for place, cells in _rows(body, name, separator, len(header), spaced, quotes_span):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < least or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{place}: {len(cells)} fields under a header of {len(header)}. "
                f"A field that holds {separator!r} or a line break needs double quotes."
            )
        yield Record(Cells(zip(header, cells, strict=False)), place)


def _header(lines: list[str], usual: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The header's place among `lines`, its separator and its cells."""

    def widest(line: str) -> tuple[str, list[str]]:
        splits = ((mark, next(csv.reader([line], delimiter=mark))) for mark in usual + ",\t;|")
        return max(splits, key=lambda split: len(split[1]))

    rows = [widest(line) for line in lines]
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    for at, (separator, cells) in enumerate(rows):
        # A title is narrower than the header. Anything else above it could be data.
        is_widest = filled[at] > max(filled[:at], default=0)
        if is_widest and columns.fit([cell.strip() for cell in cells]):
            return at, separator, cells
    return 0, *rows[0]


def _rows(
    lines: Iterable[tuple[int, str]],
    name: str,
    separator: str,
    width: int,
    spaced: bool,
    quotes_span: Callable[[], bool],
) -> Iterator[tuple[str, list[str]]]:
    lines, ahead = itertools.tee(lines)
    filled = ((number, line) for number, line in ahead if line.strip())
    upcoming = next(filled, None)
    for number, line in lines:
        place = f"{name}, line {number}"
        while upcoming and upcoming[0] <= number:
            upcoming = next(filled, None)
        # Many TSV files quote nothing, and a lone quote in one would swallow the next rows.
        tabs = {line.count("\t"), (upcoming[1] if upcoming else line).count("\t")}
        if separator == "\t" and width > 1 and tabs == {width - 1}:
            cells = line.split("\t")
            is_open = any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
            if not (is_open and quotes_span()):
                yield place, [_unquoted(cell) for cell in cells]
                continue
        record = (f"{part}\n" for _, part in itertools.chain([(number, line)], lines))
        reader = csv.reader(record, delimiter=separator, skipinitialspace=spaced, strict=True)
        try:
            yield place, next(reader)
        except csv.Error as error:
            raise UserError(f"{place}: a double quote is not closed, or not doubled.") from error


def _quotes_span_lines(body: Iterable[str], name: str, width: int) -> bool:
    """Whether a TSV file's open quotes go on over tabs and lines, judged by all of its rows."""
    tabs = set()

    def lines() -> Iterator[str]:
        for line in body:
            if line.strip():
                tabs.add(line.count("\t"))
            yield f"{line}\n"

    try:
        rows = csv.reader(lines(), delimiter="\t", strict=True)
        if any(len(row) != width and "".join(row).strip() for row in rows):
            return False
    except csv.Error:
        return False
    if tabs == {width - 1}:
        raise UserError(
            f"{name} has a double quote that may be text, or may join several lines into one "
            "field. Save it as CSV or JSON Lines."
        )
    return True


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell


def conll_records(lines: Iterable[str], name: str, columns: Columns) -> Iterator[Record]:
    """Yields a record for each sentence in `lines`, with its columns by number and by name."""
    names: dict[str, int] | None = None
    for start, rows in _conll_sentences(lines, name):
        if names is None:
            has_header = columns.fit(rows[0]) and not any(map(str.isdigit, rows[0]))
            names = {x: n for n, x in enumerate(rows.pop(0))} if has_header else _usual_names(rows)
        if not rows:
            continue
        numbered = list(map(list, zip(*rows, strict=True)))
        fields = {column: numbered[number] for column, number in names.items()}
        for column, cells in fields.items():
            if re.fullmatch(r"sent(ence)?(id|idx|number)?", folded(column)) and len({*cells}) > 1:
                raise UserError(f"{name}, line {start}: put an empty line between sentences.")
        yield Record(fields | {str(n): x for n, x in enumerate(numbered)}, f"{name}, line {start}")


def _usual_names(rows: list[list[str]]) -> dict[str, int]:
    """The word is first, or second after its number. Numbered formats put tags in any column."""
    width = len(rows[0])
    is_numbered = rows[0][0][:1] in ("0", "1") and all(_WORD_NUMBER.fullmatch(r[0]) for r in rows)
    if width > 2 and is_numbered:
        return {"tokens": 1, "tags": 2} if width == 3 else {"tokens": 1}
    return {"tokens": 0, "tags": width - 1}


def _conll_sentences(lines: Iterable[str], name: str) -> Iterator[tuple[int, list[list[str]]]]:
    """Each sentence's first line and its rows."""
    rows: list[list[str]] = []
    width = start = 0
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        if line.startswith("-DOCSTART-") or (not rows and _CONLL_COMMENT.match(line)):
            continue
        if line.strip():
            line = line.rstrip(" \t")
            cells = line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))
            width = width or max(len(cells), 2)
            if len(cells) != width:
                raise UserError(
                    f"{name}, line {number}: expected {width} columns, with a word and its tag, "
                    f"and found {len(cells)}."
                )
            start = start if rows else number
            rows.append(cells)
        elif rows:
            yield start, rows
            rows = []
