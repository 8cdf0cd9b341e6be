"""Runs `flaxmodels doctor`, the accelerator's benchmarks and its tests, within a time budget.

It needs no network, and changes none of this Python's packages. docs/hardware-runs.md explains it.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import setting
from benchmarks.machine import CHECKOUT, WHEELS
from benchmarks.machine.parts import NAMES, Part, chosen_parts, python
from benchmarks.machine.runner import Runner, started
from benchmarks.machine.summary import RESULTS, SUMMARY, Summary

# A GPU's run ends within ten minutes. On a TPU the contestants cannot compile side by side.
_MINUTES = {"cuda": 9.5, "tpu": 30, "cpu": 30}
_WRITE_MODELS = "from benchmarks.inputs import models; models.ultrabert(); {}"


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.parts if name not in ("doctor", *NAMES)]:
        parser.error(f"The parts are doctor, {', '.join(NAMES)}, and not {unknown[0]}.")
    if options.minutes is not None and not 0 < options.minutes < math.inf:
        parser.error(f"The minutes must be above 0, not {options.minutes}.")
    rehearsed = {"gpu": "cuda", "tpu": "tpu"}.get(options.rehearse)
    if (target := rehearsed or setting.detected_device()) == "cpu":
        parser.error("This machine has no GPU or TPU. `make gpu REHEARSE=gpu` rehearses on a CPU.")
    out = (options.out or CHECKOUT / time.strftime(f"runs/{target}-%Y%m%d-%H%M%S")).absolute()
    out.mkdir(parents=True, exist_ok=True)
    for name in (RESULTS, *(f"{each}.log" for each in ("doctor", *NAMES))):
        (out / name).unlink(missing_ok=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        setting.settle(target, Path(scratch, "inputs"), quick=False, rehearsal=bool(rehearsed))
        names = [name for name in options.parts or NAMES if name != "doctor"]
        parts = chosen_parts(names, out / RESULTS)
        title = f"A rehearsal for {target}, on a CPU" if rehearsed else f"A run on {target}"
        summary = Summary(out, title, [part.name for part in parts])
        runner = Runner(out, summary, options.minutes or _MINUTES[setting.device()])
        try:
            _run(runner, parts, options.wheels.absolute(), Path(scratch))
        finally:
            print(f"\n{summary.write()}\nThis is {out / SUMMARY}. The logs lie beside it.")
    return int(bool(summary.failures()))


def _run(runner: Runner, parts: list[Part], wheels: Path, scratch: Path) -> None:
    site = scratch / "site"
    # The installed package must come before the checkout, whose flaxmodels folder is only a part.
    path = [site, CHECKOUT, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, path)),
        PYTHONSAFEPATH="1",
        PYTHONUNBUFFERED="1",
        PYTHONUTF8="1",
        JAX_PLATFORMS=setting.jax_platforms(),
        HF_HUB_OFFLINE="1",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        TORCHINDUCTOR_COMPILE_THREADS="4",
    )
    # Dozens of processes import the same modules, which only the first should have to compile.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not runner.run(Part("doctor", python("benchmarks.machine.install", wheels, site), 0)):
        return
    # The models are written while `doctor` runs. If this fails, their first user tries again.
    gemma = "models.gemma_2_2b()" * any(part.name == "decoding" for part in parts)
    with started([sys.executable, "-c", _WRITE_MODELS.format(gemma)], scratch / "log", {}):
        runner.run_all(parts)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.machine", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"which run after doctor; by default {' '.join(NAMES)}")
    add("--out", type=Path, metavar="FOLDER", help="for the logs; by default a new one in runs/")
    add("--minutes", type=float, help="the time budget; by default 9.5 on a GPU, and otherwise 30")
    add("--rehearse", choices=["gpu", "tpu"], help="run that device's parts on the CPU, tiny")
    add("--wheels", type=Path, default=WHEELS, metavar="FOLDER", help="as `make wheels` filled it")
    return parser


if __name__ == "__main__":
    # The parts have process groups of their own, so only an orderly exit ends them.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
