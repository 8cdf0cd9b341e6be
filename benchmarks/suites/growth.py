"""The commands that stream, on an input and on ten times as much, with small models.

Past start-up, time should grow tenfold, and memory hardly at all.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import programs
from benchmarks.harness.rows import Row
from benchmarks.inputs import models, texts
from benchmarks.suites import tokenizing


def rows() -> Iterator[Row]:
    for name, arguments, usual in [
        ("embed", _embed, 2000),
        ("predict", _predict, 2000),
        ("eval", _evaluate, 2000),
        ("generate", _generate, 100),
        ("tokenize", tokenizing.arguments, 3000),
    ]:
        for times in (1, 10):
            command = programs.command(partial(arguments, times * usual))
            yield Row(f"{name}-{times}x", [command], times * usual, "texts", extra=True)


def _embed(count: int, out: Path) -> list[Any]:
    model, file = models.ultrabert(small=True), texts.lines_file("short", count)
    return ["embed", model, f"--file={file}", f"--out={out}.npy"]


def _predict(count: int, _: Path) -> list[Any]:
    model = models.modernbert("token-classification", small=True)
    return ["predict", model, f"--file={texts.lines_file('short', count)}"]


def _evaluate(count: int, _: Path) -> list[Any]:
    model = models.modernbert("sequence-classification", small=True)
    return [
        "eval",
        model,
        "--task=classification",
        f"--data={texts.records_file('labelled', count)}",
    ]


def _generate(count: int, _: Path) -> list[Any]:
    model, file = models.smollm2(small=True), texts.lines_file("sentence", count)
    return ["generate", model, f"--file={file}", "--max-new-tokens=8"]
