"""JSON Lines, and JSON documents: a list of records, an object of splits, or SQuAD's layout."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from flaxmodels.errors import UserError
from flaxmodels.readers.sources import SPLIT_NAMES, Split
from flaxmodels.readers.values import Record

_WRAPPERS = ("data", "records", "rows", "examples", "items")


def json_line_records(lines: Iterable[str], name: str) -> Iterator[Record]:
    """Yields the record on each of `lines` that is not blank. Errors call the file `name`."""
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        place = f"{name}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{place}: not a JSON record on one line ({reason}).") from error
        if not isinstance(record, dict):
            raise UserError(f"{place}: a record is a JSON object, not {type(record).__name__}.")
        yield Record(record, place)


def json_document(lines: Iterable[str], name: str) -> Any:
    """Parses `lines` as one JSON document. Errors call the file `name`."""
    text = "\n".join(lines)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not JSON: {error}.") from error


def json_records(lines: Iterable[str], name: str, split: Split) -> Iterator[Record]:
    """Yields the records of a .json file, which is as often JSON Lines as one document."""
    lines, ahead = itertools.tee(lines)
    starts = [line.lstrip()[0] for line in itertools.islice(filter(str.strip, ahead), 2)]
    del ahead  # Or it would keep every line.
    if starts in ([], ["{", "{"]):
        split.check_none_named(name)
        yield from json_line_records(lines, name)
        return
    document = json_document(lines, name)
    members = document.items() if isinstance(document, dict) else ()
    lists = {key: value for key, value in members if isinstance(value, list)}
    if any(key.lower() in SPLIT_NAMES or key in split.named for key in lists):
        for part in split.choose(lists, name):
            yield from _listed(lists[part], f"{name}#{part}")
    else:
        split.check_none_named(name)
        yield from _listed(document, name)


def _listed(document: Any, name: str) -> Iterator[Record]:
    names = []
    if isinstance(document, dict):
        if isinstance(document.get("columns"), list):  # As pandas writes with orient="split".
            names = list(map(str, document["columns"]))
        wrapped = (document[key] for key in _WRAPPERS if isinstance(document.get(key), list))
        document = next(wrapped, [document])
    if not isinstance(document, list):
        raise UserError(f"{name} holds no list of records.")
    for number, item in enumerate(document, 1):
        place = f"{name}, record {number}"
        if isinstance(item, dict) and "paragraphs" in item:
            yield from _squad_questions(item, f"{name}, article {number}")
        elif isinstance(item, dict):
            yield Record(item, place)
        else:
            values = item if isinstance(item, list) else [item]
            columns = itertools.chain(names, map(str, itertools.count(len(names))))
            yield Record(dict(zip(columns, values, strict=False)), place)


def _squad_questions(article: dict[str, Any], place: str) -> Iterator[Record]:
    try:
        for number, paragraph in enumerate(article["paragraphs"], 1):
            for count, question in enumerate(paragraph["qas"], 1):
                fields = question | {"context": paragraph["context"]}
                yield Record(fields, f"{place}, paragraph {number}, question {count}")
    except (KeyError, TypeError) as error:
        raise UserError(f"{place}: each of SQuAD's paragraphs has a context and qas.") from error
