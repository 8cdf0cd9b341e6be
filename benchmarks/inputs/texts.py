"""Real text that needs no download: Python's documentation, as each task's records.

Records come shortest first, which spares the peers most of their padding. The labels are made up.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.files import written_once

LABELS = ["O", "B-X", "I-X"]

Record = dict[str, Any]
# Draws from 1 to so many consecutive sentences.
Draw = Callable[[int], str]


def _masked(draw: Draw) -> Record:
    words = draw(2).split()
    words[len(words) // 2] = "[MASK]"
    return {"text": " ".join(words)}


def _labelled(draw: Draw) -> Record:
    text = draw(2)
    return {"text": text, "label": LABELS[len(text) % 3]}


def _tagged(draw: Draw) -> Record:
    words = draw(2).split()
    return {"tokens": words, "tags": [LABELS[len(word) % 3] for word in words]}


def _question(draw: Draw) -> Record:
    """Draws a question whose answer is its whole context, so that F1 tells random spans apart."""
    context = draw(9)
    return {"question": draw(1), "context": context, "answers": [context]}


def _scored(draw: Draw) -> Record:
    first, second = draw(2), draw(2)
    return {"text": first, "text_pair": second, "score": abs(len(first) - len(second))}


_KINDS: dict[str, Callable[[Draw], Record]] = {
    "sentence": lambda draw: {"text": draw(1)},
    "short": lambda draw: {"text": draw(2)},
    "mixed": lambda draw: {"text": draw(2 ** (len(draw(1)) % 6))},
    "page": lambda draw: {"text": draw(40)},
    "masked": _masked,
    "labelled": _labelled,
    "tagged": _tagged,
    "question": _question,
    "scored": _scored,
    "pair": lambda draw: {"query": draw(1), "positive": draw(6)},
    "exchange": lambda draw: {"prompt": draw(3), "completion": draw(6)},
    "preference": lambda draw: {"prompt": draw(2), "chosen": draw(4), "rejected": draw(4)},
}


def records_file(kind: str, count: int) -> Path:
    return _records(kind, count) / "records.jsonl"


def lines_file(kind: str, count: int) -> Path:
    """Returns a file with each record's text on a line."""
    return _records(kind, count) / "lines.txt"


def records(kind: str, count: int) -> list[Record]:
    return list(map(json.loads, records_file(kind, count).read_text().splitlines()))


def write_records(file: Path, found: Iterable[Record]) -> None:
    file.write_text("".join(json.dumps(record) + "\n" for record in found))


@written_once
def tokenizer(folder: Path) -> None:
    """Writes a small tokenizer with UltraBERT's special tokens."""
    from flaxmodels.train.data import bpe

    for name, content in bpe.train_tokenizer(_sentences(), 8192).files().items():
        (folder / name).write_bytes(content)


@written_once
def _records(folder: Path, kind: str, count: int) -> None:
    known, rng = _sentences(), np.random.default_rng(count)

    def draw(most: int) -> str:
        start = rng.integers(len(known) - most)
        return " ".join(known[start : start + 1 + rng.integers(most)])

    drawn = sorted((_KINDS[kind](draw) for _ in range(count)), key=lambda x: len(str(x)))
    write_records(folder / "records.jsonl", drawn)
    (folder / "lines.txt").write_text("".join(x["text"] + "\n" for x in drawn if "text" in x))


@functools.cache
def _sentences() -> list[str]:
    return (_documentation() / "sentences.txt").read_text().splitlines()


@written_once
def _documentation(folder: Path) -> None:
    from flaxmodels.train.data import python_docs

    pages = (json.loads(line)["text"] for line in python_docs.json_lines().splitlines())
    prose = re.findall(r"(?<=\. )[A-Z][a-zA-Z ,'-]{20,200}\.", " ".join(" ".join(pages).split()))
    (folder / "sentences.txt").write_text("\n".join(dict.fromkeys(prose)))
