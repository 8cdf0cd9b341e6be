"""Runs flaxmodels beside its peers on this machine's GPU, TPU or CPU, and prints one table.

Each row's details go to standard error as they arrive.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import SUITES, all_rows
from benchmarks.harness import plot, setting, table
from benchmarks.harness.rows import Contestant, Row
from benchmarks.harness.run import Result, Settings, run


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        setting.settle(
            options.device, options.inputs or Path(scratch), options.quick, options.rehearse
        )
        options.all |= options.device != "cpu"
        if options.device == "tpu":
            options.parallel = 1  # Only one process can hold a TPU.
        if not (rows := _chosen(all_rows(), options)):
            print("No row matches: see `python -m benchmarks --list --all`.", file=sys.stderr)
            return 2
        if options.list:
            for name, row in rows.items():
                print(f"{name}: {', '.join(each.name for each in row.contestants)}")
            return 0
        file = options.results or Path(scratch, "results.jsonl")
        is_sound = options.no_run or _run(rows, file, options)
        results = _read(file)
    print(table.markdown(results))
    if options.plot:
        plot.write(results, setting.usual_dtype(), options.plot)
    return int(not is_sound)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="regular expressions on ROW/CONTESTANT; by default all run")
    add("--skip", action="append", default=[], metavar="PATTERN", help="leave these out")
    add("--all", action="store_true", help="on a CPU, add the variants and the rows that take long")
    add("--quick", action="store_true", help="use tiny models, to see that the rows run")
    add("--list", action="store_true", help="name the rows and contestants, and run nothing")
    add("--device", choices=setting.DEVICES, default=setting.detected_device())
    add("--rehearse", action="store_true", help="run the device's rows on the CPU, at tiny sizes")
    for framework in ("jax", "torch"):
        about = {"metavar": "PATH", "help": f"runs the {framework} contestants"}
        add(f"--{framework}-python", type=os.path.abspath, default=sys.executable, **about)
    add("--results", type=Path, metavar="FILE", help="append each row; its last run counts")
    add("--no-run", action="store_true", help="only print what --results holds")
    add("--plot", type=Path, metavar="FILE", help="draw speed against length, as SVG")
    add("--inputs", type=Path, metavar="FOLDER", help="keep the models and texts for another run")
    add("--parallel", type=int, default=1, help="how many contestants load and compile at once")
    add("--seconds", type=float, default=1, help="how long each contestant is timed")
    add("--timeout", type=float, help="seconds for each to prepare, and again to be timed")
    add(
        "--prepare-within",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="drop the contestants that are not ready so long after the start, and time the rest",
    )
    add("--minutes", type=float, default=math.inf, help="start no row after so long")
    return parser


def _chosen(rows: dict[str, Row], options: argparse.Namespace) -> dict[str, Row]:
    def is_chosen(name: str, contestant: Contestant) -> bool:
        def matches(patterns: list[str]) -> bool:
            return any(re.search(pattern, f"{name}/{contestant.name}") for pattern in patterns)

        is_offered = options.all or not (rows[name].extra or contestant.extra)
        return is_offered and matches(options.patterns or [""]) and not matches(options.skip)

    return {
        name: dataclasses.replace(row, contestants=kept)
        for name, row in rows.items()
        if (kept := [each for each in row.contestants if is_chosen(name, each)])
    }


def _run(rows: dict[str, Row], file: Path, options: argparse.Namespace) -> bool:
    """Runs the rows, and returns whether all went well.

    A peer that cannot run is a result, but wrong outputs are a fault.
    """
    interpreters = {"jax": options.jax_python, "torch": options.torch_python}
    timeout = options.timeout or (1200 if options.all else 300)
    parallel, prepared = max(options.parallel, 1), time.monotonic() + options.prepare_within
    settings = Settings(interpreters, parallel, options.seconds, timeout, prepared)
    deadline, left, reports = time.monotonic() + 60 * options.minutes, dict(rows), []
    with file.open("a") as lines, contextlib.closing(run(rows, settings)) as results:
        for result in results:
            print(json.dumps(result), file=lines, flush=True)
            print(table.details(result), file=sys.stderr)
            reports += result["contestants"]
            del left[result["name"]]
            if left and time.monotonic() > deadline:
                print(f"No time was left for {' '.join(left)}", file=sys.stderr)
                break
    return not any("error" in each and (each["through"] or "seconds" in each) for each in reports)


def _read(file: Path) -> dict[str, Result]:
    """Returns each row's last result, in the order of the suites."""
    results = {each["name"]: each for each in map(json.loads, file.read_text().splitlines())}
    return dict(sorted(results.items(), key=lambda item: SUITES.index(item[0].split("/")[0])))


if __name__ == "__main__":
    # The contestants have process groups of their own, so only an orderly exit ends them.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
