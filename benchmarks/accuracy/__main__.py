"""Fine-tunes ModernBERT-base on CLINC150, WNUT-17 and XQuAD, and prints the test scores.

For ner and qa, transformers trains first, and flaxmodels then starts from the same head and takes
the same batches. A side that has finished in OUT does not run again.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.accuracy.subsets import RECIPES, Recipe, Records

_TASKS = {"classify": "classification", "ner": "ner", "qa": "qa"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of clinc150, wnut17 and xquad")
    parser.add_argument("out", type=Path)
    parser.add_argument("presets", nargs="*", default=list(RECIPES), help="by default all")
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    options = parser.parse_args()
    for preset in options.presets:
        recipe, out, init = RECIPES[preset], options.out / preset, options.model
        job = recipe, *recipe.cut(options.data), out
        out.mkdir(parents=True, exist_ok=True)
        if preset != "classify":
            _report(out, "transformers", functools.partial(_transformers, preset, init, *job))
            init = str(out / "initial")
        _report(out, "flaxmodels", functools.partial(_flaxmodels, preset, init, *job))


def _report(out: Path, side: str, run: Callable[[], dict[str, Any]]) -> None:
    path, start = out / f"{side}.json", time.perf_counter()
    if not path.exists():
        path.write_text(json.dumps(run() | {"seconds": time.perf_counter() - start}))
    result = json.loads(path.read_text())
    first, *_, last = result.pop("losses")
    figures = {**result, "first_loss": first, "last_loss": last}
    print(out.name, side, *(f"{name}={x:.4f}" for name, x in figures.items()), flush=True)


def _transformers(*job: Any) -> dict[str, Any]:
    from benchmarks.accuracy.pytorch import finetune

    return finetune(*job)


def _flaxmodels(
    preset: str, init: str, recipe: Recipe, train: Records, test: Records, out: Path
) -> dict[str, Any]:
    import flaxmodels as fm
    from flaxmodels import train as training
    from flaxmodels.configs.run_files import load_run_config

    for name, records in (("train", train), ("test", test)):
        (out / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))
    settings = {
        "init": init,
        "out": str(out / "run"),
        "epochs": 1,
        "dtype": "float32",
        "batch_size": recipe.batch_size,
        "data": {"train": str(out / "train.jsonl"), "holdout": 0, "shuffle": preset == "classify"},
        "optimizer": {
            "learning_rate": recipe.learning_rate,
            "warmup_steps": recipe.warmup_steps,
            "warmup_share": 0,
            "weight_decay": 0.01,
        },
        "log.every": 1,
    }
    training.train(load_run_config(preset, settings))
    result = fm.evaluate(out / "run", _TASKS[preset], out / "test.jsonl")
    steps = map(json.loads, (out / "run/metrics.jsonl").read_text().splitlines())
    scores = {name: value for name, value in result.items() if isinstance(value, float)}
    return scores | {"losses": [step["loss"] for step in steps if "loss" in step]}


if __name__ == "__main__":
    main()
