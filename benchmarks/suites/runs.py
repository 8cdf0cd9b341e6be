"""`flaxmodels train` for a few steps of a small model, which shows what a run costs besides steps.

It starts, reads the data, compiles, saves a checkpoint and exports. The peer is a bare loop that
does the same, with no Trainer. On records the last losses must agree; on text the rows differ.
"""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import programs
from benchmarks.harness.files import new_path, written_once
from benchmarks.harness.rows import TOLERANCES, Call, Row, peer
from benchmarks.harness.setting import usual_dtype
from benchmarks.inputs import models
from benchmarks.peers import pytorch_losses
from benchmarks.suites import objectives, saving
from benchmarks.suites.objectives import Job

_STEPS, _ROWS, _LENGTH = 5, 3, 120


def _on_text(objective: str, model: Any, head: str) -> Job:
    loss = partial(pytorch_losses.pretrain, head, (_ROWS, _LENGTH))
    settings = {"objective.name": objective, "batch_size": _ROWS, "data.length": _LENGTH}
    settings |= {"objective.mask_ratios": [0.15]} if objective == "mlm" else {}
    return Job("finetune", model, "page", 13, "transformers", loss, settings)


_JOBS = {
    "mlm": _on_text("mlm", models.ultrabert, "MaskedLM"),
    "clm": _on_text("clm", models.smollm2, "CausalLM"),
    **objectives.JOBS,
}
_RESUMED = _JOBS["classify"]


def rows() -> Iterator[Row]:
    runs = {name: (job, partial(_arguments, job), False) for name, job in _JOBS.items()}
    for name, (job, arguments, resumes) in (runs | {"resume": (_RESUMED, _resuming, True)}).items():
        is_compared = job.kind != "page"
        contestants = [
            programs.command(arguments, (lambda found, _: found["loss"]) if is_compared else None),
            peer(job.peer, _theirs, job, resumes),
        ]
        yield Row(name, contestants, _STEPS, "steps", TOLERANCES[usual_dtype()])


def _arguments(job: Job, out: Path, stop_at: int = _STEPS) -> list[str]:
    settings = job.our_settings(small=True) | {"out": out, "steps": 2 * _STEPS, "stop_at": stop_at}
    return ["train", job.preset, *(f"{key}={value}" for key, value in settings.items())]


def _resuming(out: Path) -> list[str]:
    shutil.copytree(_our_first_half(), out)
    return _arguments(_RESUMED, out, 2 * _STEPS)


@written_once
def _our_first_half(folder: Path) -> None:
    from flaxmodels.train import train

    _, preset, *settings = _arguments(_RESUMED, folder)
    train(preset, settings)


@written_once
def _their_first_half(folder: Path) -> None:
    _their_run(_RESUMED, None, folder)


def _theirs(job: Job, resumes: bool) -> Call:
    earlier = _their_first_half() if resumes else None
    return lambda: _their_run(job, earlier, new_path())


def _their_run(job: Job, earlier: Path | None, out: Path) -> Any:
    step = job.their_step(small=True)
    if earlier:
        saving.their_resume(step, earlier)
    for _ in range(_STEPS):
        loss, _ = step()
    saving.their_save(step, out)
    step.model.save_pretrained(str(out / "export"))
    return loss
