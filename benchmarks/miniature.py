"""UltraBERT's recipe in miniature: a teacher, and four students that see the same tokens.

It prints a table, and writes the runs, results.json and curves.svg to --out. The same command
again resumes.
"""

import argparse
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import flaxmodels as fm
from flaxmodels.io.layout import ORBAX_PARAMS
from flaxmodels.readers import read_lines
from flaxmodels.train import prune, train

_LENGTH, _BATCH, _POINTS = 64, 30, 6
_TEACHER_STEPS, _STUDENT_STEPS = 1260, 450
_STUDENT = {"hidden_size": 48, "intermediate_size": 96, "head_dim": 16, "prediction_head_size": 48}
_MIXED = {"objective.mask_ratios": [0.05, 0.5], "objective.row_shares": [4, 1]}
# The mix masks 14% of all tokens, so both kinds of student get as many targets.
_SINGLE = {"objective.mask_ratios": [0.14]}
# The paper trains pruned models at a third of its rate from scratch.
_PRUNED_RATE = 2e-3
_SCORED_RATIOS, _SCORED_ROWS = (0.05, 0.14), 768
_TEACHER = "Teacher"

# A model's held-out loss at each of `_SCORED_RATIOS`, by the tokens that it had trained on.
Curve = dict[int, list[float]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.miniature", description=__doc__)
    parser.add_argument("--data", type=Path, default="../shared/data", help="the shared data")
    parser.add_argument("--out", type=Path, default="runs/miniature")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of steps")
    options = parser.parse_args()
    if not (held_out := options.data / "wikitext2/wiki.test.raw").exists():
        parser.error(f"--data must hold gutenberg/ and wikitext2/, but there is no {held_out}.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("flaxmodels").setLevel(logging.INFO)

    # Resumed at another scale, students would go on from the cut of an earlier teacher.
    runs = _train_all(options.data, options.out / f"scale-{options.scale:g}", options.scale)
    score = _scorer(fm.Tokenizer.load(runs[_TEACHER][0]), held_out)
    results = {name: _measured(*folders, score) for name, folders in runs.items()}
    (options.out / "results.json").write_text(json.dumps(results, indent=2))
    _plot(results, options.out / "curves.svg")
    print(_table(results))


def _train_all(data: Path, out: Path, scale: float) -> dict[str, tuple[Path, Path | None]]:
    """Trains all runs. Returns each run's folder, and the folder of its first weights if any."""
    text = [str(data / "gutenberg"), str(data / "wikitext2/wiki.valid.raw")]
    teacher, pruned = out / "teacher", out / "pruned"

    def run(folder: Path, steps: int, settings: dict[str, Any]) -> tuple[Path, Path | None]:
        every = max(round(steps * scale / _POINTS), 1)
        sizes = {"steps": every * _POINTS, "batch_size": _BATCH, "data.length": _LENGTH}
        kept = {"checkpoint.every": every, "checkpoint.keep": _POINTS}
        reads = {"data.train": text, "data.holdout": 0}
        train("tiny-mlm", {"out": folder, "unroll": True} | sizes | kept | reads | settings)
        return folder, settings.get("init")

    runs = {_TEACHER: run(teacher, _TEACHER_STEPS, {})}
    if not pruned.exists():
        prune(teacher, text, rows=512, length=_LENGTH, **_STUDENT).save(pruned)  # type: ignore[arg-type]
    cut = {"init": pruned, "optimizer.learning_rate": _PRUNED_RATE}
    new = {"tokenizer": teacher} | {f"model.{name}": size for name, size in _STUDENT.items()}
    students = {
        "Pruned and distilled": ("distilled", cut | _MIXED | {"objective.teacher": teacher}),
        "Pruned, no teacher": ("untaught", cut | _MIXED),
        "From scratch, mixed ratios": ("mixed", new | _MIXED),
        "From scratch, one ratio": ("single", new | _SINGLE),
    }
    for name, (folder, settings) in students.items():
        runs[name] = run(out / folder, _STUDENT_STEPS, settings)
    return runs


def _scorer(tokenizer: fm.Tokenizer, path: Path) -> Callable[[Any, Any], list[float]]:
    """Scores every model on the same rows and masks, whatever ratios it was trained at."""
    text = np.array(tokenizer.encode("\n".join(read_lines(path)), add_special_tokens=False))
    windows = text[: len(text) - len(text) % (_LENGTH - 1)].reshape(-1, _LENGTH - 1)
    rng = np.random.default_rng(0)
    windows = rng.permutation(windows)[:_SCORED_ROWS]
    ids = np.pad(windows, [(0, 0), (1, 0)], constant_values=tokenizer.bos_token_id)
    order = 1 + rng.random(windows.shape).argsort()
    rows = np.arange(len(ids))[:, None]

    def batch(ratio: float) -> tuple[np.ndarray, ...]:
        at, masked = order[:, : round(ratio * _LENGTH)], ids.copy()
        masked[rows, at] = tokenizer.mask_token_id
        return masked, rows, at, ids[rows, at]

    batches = list(map(batch, _SCORED_RATIOS))
    return lambda model, params: [float(_loss(model, params, *each)) for each in batches]


@functools.partial(jax.jit, static_argnums=0)
def _loss(model: Any, params: Any, masked: Any, rows: Any, at: Any, labels: Any) -> jax.Array:
    hidden = model.apply({"params": params}, masked, method="encode").last_hidden_state
    logits = model.apply({"params": params}, hidden[rows, at], method="predict")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _measured(run: Path, start: Path | None, score: Callable[..., list[float]]) -> dict[str, Any]:
    loaded = fm.load(run)
    curve: Curve = {0: score(loaded.model, fm.load(start).params)} if start else {}
    steps = sorted(int(path.name) for path in (run / "checkpoints").iterdir())
    with ocp.StandardCheckpointer() as reader:
        for step in steps if run.name != "teacher" else steps[-1:]:
            saved = (run / "checkpoints" / str(step) / ORBAX_PARAMS).resolve()
            params = reader.restore(saved, loaded.params)
            curve[step * _BATCH * _LENGTH] = score(loaded.model, params)
    return {"parameters": loaded.num_parameters, "curve": curve}


def _table(results: dict[str, Any]) -> str:
    titles = ["Model", "Parameters", "Tokens", *(f"Loss at {x:.0%}" for x in _SCORED_RATIOS)]
    lines = [titles, ["---"] * len(titles)]
    for name, result in results.items():
        tokens, losses = max(result["curve"].items())
        counts = f"{result['parameters']:,}", f"{tokens:,}"
        lines.append([name, *counts, *(f"{loss:.2f}" for loss in losses)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _plot(results: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        tokens, losses = np.array([*result["curve"]]), np.array([*result["curve"].values()])[:, 0]
        if name == _TEACHER:
            axes.axhline(losses[-1], color="grey", linestyle="--", label="Teacher, at its end")
        else:
            axes.plot(tokens / 1000, losses, marker="o", markersize=4, label=name)
    axes.set_xlabel("The student's training tokens, in thousands")
    axes.set_ylabel(f"Held-out loss with {_SCORED_RATIOS[0]:.0%} masked")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "curves"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
