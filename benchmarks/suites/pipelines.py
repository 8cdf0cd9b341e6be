"""Each pipeline and its command, from text to result, beside (sentence-)transformers.

Embeddings come from UltraBERT-150M's shape and texts of mixed length, text from SmolLM2, and the
rest from ModernBERT-base. Only our commands also print their results.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import programs
from benchmarks.harness.rows import TOLERANCES, Call, Row, ours, peer
from benchmarks.harness.setting import by_device, device, usual_dtype
from benchmarks.inputs import models, texts
from benchmarks.peers import pytorch_eval


def _scores(results: list[Any]) -> np.ndarray:
    listed = (result if isinstance(result, list) else [result] for result in results)
    return np.array([each["score"] for result in listed for each in result])


def _first_features(results: list[Any]) -> np.ndarray:
    """Returns each text's first five vectors, since transformers also returns the padding's."""
    return np.array([np.reshape(each, (-1, np.shape(each)[-1]))[:5] for each in results])


def _bytes(results: list[Any]) -> np.ndarray:
    return np.array(list("".join(each["generated_text"] for (each,) in results).encode()))


@dataclasses.dataclass(frozen=True)
class _Job:
    """A pipeline to time, on a small and a large count of texts. `compared` reads its results."""

    model: Callable[[], Path]
    kind: str
    counts: tuple[int, int]
    command: str
    compared: Callable[[list[Any]], np.ndarray] = _scores
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


_JOBS = {
    "embedding": _Job(models.ultrabert, "mixed", (3, 37), "embed", np.array),
    "fill-mask": _Job(models.modernbert, "masked", (3, 67), "fill-mask"),
    "feature-extraction": _Job(
        models.modernbert, "short", (3, 61), "embed --per-token", _first_features
    ),
    "text-classification": _Job(
        partial(models.modernbert, "sequence-classification"), "short", (3, 71), "predict"
    ),
    "token-classification": _Job(
        partial(models.modernbert, "token-classification"),
        "short",
        (3, 71),
        "predict --aggregation=none",
    ),
    "question-answering": _Job(
        partial(models.modernbert, "question-answering"), "question", (2, 17), "predict"
    ),
    "text-generation": _Job(
        models.smollm2,
        "sentence",
        (1, 13),
        "generate --greedy --max-new-tokens=21",
        _bytes,
        {"do_sample": False, "max_new_tokens": 21},
    ),
}


def rows() -> Iterator[Row]:
    for task, job in _JOBS.items():
        for size, count in (("small", job.counts[0]), ("large", job.counts[1] * by_device(1, 200))):
            # In bfloat16, near ties send generated texts apart.
            if task != "text-generation" or usual_dtype() == "float32":
                yield _row(f"{task}-{size}", task, count)


def _row(name: str, task: str, count: int) -> Row:
    job = _JOBS[task]
    library = "sentence-transformers" if task == "embedding" else "transformers"
    best = {"embedding": 4, "question-answering": 4, "text-generation": 16}.get(task, 8)
    contestants = [
        ours(_ours, task, count),
        programs.command(partial(_arguments, job, count), lambda found, _: job.compared(found)),
        *(
            peer(f"{library}-{size}", _theirs, task, count, size, extra=size != best)
            for size in by_device((best, 1, 32), (32, 256))
        ),
    ]
    targets = {library: 2} if name == "embedding-large" else {}
    return Row(name, contestants, count, "texts", TOLERANCES[usual_dtype()], targets)


def _inputs(job: _Job, count: int) -> list[Any]:
    return [
        each.get("text") or {role: each[role] for role in ("question", "context")}
        for each in texts.records(job.kind, count)
    ]


def _arguments(job: _Job, count: int, _: Path) -> list[Any]:
    file = (texts.records_file if job.kind == "question" else texts.lines_file)(job.kind, count)
    return [*job.command.split(), job.model(), f"--file={file}", f"--dtype={usual_dtype()}"]


def _call(pipeline: Callable[[list[Any]], Any], job: _Job, count: int) -> Call:
    inputs = _inputs(job, count)
    return lambda: partial(job.compared, pipeline(inputs, **job.options))


def _ours(task: str, count: int) -> Call:
    import flaxmodels as fm

    job = _JOBS[task]
    return _call(fm.pipeline(task, job.model(), dtype=usual_dtype()), job, count)


def _theirs(task: str, count: int, batch_size: int) -> Call:
    job, dtype = _JOBS[task], usual_dtype()
    folder = str(job.model())
    if task == "embedding":
        pipeline = pytorch_eval.embedder(folder, device(), dtype).encode
    elif task == "question-answering":
        loaded = pytorch_eval.load("QuestionAnswering", folder, device(), dtype)
        pipeline = partial(pytorch_eval.answers, *loaded)
    else:
        import transformers

        pipeline = transformers.pipeline(task, folder, dtype=dtype, device=device())
    return _call(partial(pipeline, batch_size=batch_size), job, count)
