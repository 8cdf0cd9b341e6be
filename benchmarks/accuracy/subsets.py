"""Cuts the data sets to what two cores can train on, and fixes the order of the batches."""

import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Records = list[dict[str, Any]]


class Recipe(NamedTuple):
    """How to fine-tune on one data set. `cut` reads its training and test records from a folder."""

    cut: Callable[[Path], tuple[Records, Records]]
    batch_size: int
    learning_rate: float
    warmup_steps: int


def clinc(data: Path) -> tuple[Records, Records]:
    """Returns half of each intent's training requests, and every in-scope test request."""
    splits = json.loads((data / "clinc150/data_full.json").read_text())
    train, test = (
        [{"text": text, "label": label} for text, label in splits[name]]
        for name in ("train", "test")
    )
    return _shuffled(train[::2]), test


def wnut(data: Path) -> tuple[Records, Records]:
    """Returns 480 training sentences that hold an entity, and every sixth test sentence."""
    train, test = (
        _sentences(data / "wnut17" / name)
        for name in ("wnut17train.conll", "emerging.test.annotated")
    )
    train = _shuffled([record for record in train if set(record["tags"]) != {"O"}])[:480]
    return _in_even_batches(train, lambda record: len(" ".join(record["tokens"]))), test[::6]


def xquad(data: Path) -> tuple[Records, Records]:
    """400 questions on 40 articles, each with its answer's sentence alone as the context, and
    every question on the other 8 articles, with its whole paragraph."""
    articles = json.loads((data / "xquad/xquad.en.json").read_text())["data"]
    train, test = (
        [
            {**question, "context": paragraph["context"]}
            for article in part
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
        for part in (articles[:40], articles[40:])
    )
    train = [_answer_sentence(record) for record in _shuffled(train)[:400]]
    return _in_even_batches(train, lambda record: len(record["question"] + record["context"])), test


RECIPES = {
    "classify": Recipe(clinc, 32, 1.5e-4, 15),
    "ner": Recipe(wnut, 8, 1e-4, 6),
    "qa": Recipe(xquad, 8, 1e-4, 5),
}


def _shuffled(items: list[Any]) -> list[Any]:
    return random.Random(0).sample(items, len(items))


def _in_even_batches(records: Records, size: Callable[[Any], int]) -> Records:
    """Orders the records in batches of 8 of about one length, to spare transformers padding."""
    ordered = sorted(records, key=size)
    batches = [ordered[start : start + 8] for start in range(0, len(ordered), 8)]
    return [record for batch in _shuffled(batches) for record in batch]


def _sentences(path: Path) -> Records:
    blocks = re.split(r"\n\s*\n", path.read_text().strip())
    rows = ([line.split("\t") for line in block.split("\n")] for block in blocks)
    return [{"tokens": [w for w, _ in row], "tags": [tag for _, tag in row]} for row in rows]


def _answer_sentence(record: dict[str, Any]) -> dict[str, Any]:
    context, (answer,) = record["context"], record["answers"]
    first = answer["answer_start"]
    breaks = [0, *(found.end() for found in re.finditer(r"[.?!] (?=[A-Z])", context)), len(context)]
    start = max(place for place in breaks if place <= first)
    end = min(place for place in breaks if place >= first + len(answer["text"]))
    moved = answer | {"answer_start": first - start}
    return record | {"context": context[start:end].rstrip(), "answers": [moved]}
