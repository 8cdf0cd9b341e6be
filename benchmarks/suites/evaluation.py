"""Each task of `evaluate` and `flaxmodels eval` beside the PyTorch route, in float32.

A call loads the model, reads the data and scores it. Perplexity is SmolLM2's, and all else
ModernBERT-base's.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import programs
from benchmarks.harness.files import written_once
from benchmarks.harness.rows import Call, Row, ours, peer
from benchmarks.harness.setting import by_device, device
from benchmarks.inputs import models, texts
from benchmarks.peers import pytorch_eval


@dataclasses.dataclass(frozen=True)
class _Job:
    """A task to time, on a small and a large count of records. Its `metrics` must agree."""

    model: Callable[[], Path]
    data: Callable[[int], Path]
    counts: tuple[int, int]
    metrics: tuple[str, ...]
    peer: str = "transformers"
    cpu_batch: int = 8


@written_once
def _beir(folder: Path, count: int) -> None:
    pairs = texts.records("pair", count)
    for name, role in (("queries", "query"), ("corpus", "positive")):
        found = ({"_id": f"{role}{n}", "text": pair[role]} for n, pair in enumerate(pairs))
        texts.write_records(folder / f"{name}.jsonl", found)
    judged = "".join(f"query{n}\tpositive{n}\t1\n" for n in range(count))
    (folder / "qrels").mkdir()
    (folder / "qrels/test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")


def _of(kind: str) -> Callable[[int], Path]:
    return partial(texts.records_file, kind)


def _with(head: str) -> Callable[[], Path]:
    return partial(models.modernbert, head)


_EMBEDDER = "sentence-transformers"
_JOBS = {
    "perplexity": _Job(models.smollm2, partial(texts.lines_file, "short"), (3, 47), ("loss",)),
    "mlm": _Job(models.modernbert, _of("short"), (3, 71), ("loss", "accuracy")),
    "classification": _Job(
        _with("sequence-classification"), _of("labelled"), (5, 73), ("accuracy", "f1_macro")
    ),
    "ner": _Job(_with("token-classification"), _of("tagged"), (3, 67), ("f1", "accuracy")),
    "qa": _Job(_with("question-answering"), _of("question"), (2, 17), ("f1",), cpu_batch=4),
    "retrieval": _Job(models.modernbert, _beir, (3, 23), ("ndcg@10", "mrr@10"), _EMBEDDER),
    "similarity": _Job(
        models.modernbert, _of("scored"), (5, 37), ("spearman", "pearson"), _EMBEDDER
    ),
}
_WINDOWS = {"max_length": 1024, "stride": 512}


def rows() -> Iterator[Row]:
    for task, job in _JOBS.items():
        for size, count in (("small", job.counts[0]), ("large", job.counts[1] * by_device(1, 200))):
            contestants = [
                ours(_ours, task, count),
                programs.command(partial(_arguments, task, count), partial(_metrics, task)),
                peer(job.peer, _theirs, task, count, warms_up=True),  # Its first call imports.
            ]
            yield Row(f"{task}-{size}", contestants, count, "records")


def _options(task: str) -> dict[str, Any]:
    return {"dtype": "float32"} | (_WINDOWS if task == "perplexity" else {})


def _metrics(task: str, result: dict[str, Any], _: Path | None = None) -> list[list[float]]:
    return [[result[name] for name in _JOBS[task].metrics]]


def _arguments(task: str, count: int, _: Path) -> list[Any]:
    options = {"task": task, "data": _JOBS[task].data(count), **_options(task)}
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    return ["eval", _JOBS[task].model(), *flags]


def _ours(task: str, count: int) -> Call:
    from flaxmodels import evaluate

    model, data = _JOBS[task].model(), _JOBS[task].data(count)
    return lambda: _metrics(task, evaluate(model, task, data, **_options(task)))


def _theirs(task: str, count: int) -> Call:
    job = _JOBS[task]
    options = _WINDOWS if task == "perplexity" else {"batch_size": by_device(job.cpu_batch, 256)}
    route = partial(getattr(pytorch_eval, task), str(job.model()), job.data(count), **options)
    return lambda: _metrics(task, route(device=device()))
