"""Runs flaxmodels beside its peers on this machine's GPU or CPU, and checks that outputs agree."""

import argparse
import dataclasses
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import all_rows, harness
from benchmarks.rows import Row


def main() -> int:
    options = _parser().parse_args()
    rows = _chosen(all_rows(options.device), options.patterns, options.skip)
    if not rows:
        print("No row matches: see `python -m benchmarks --list`.", file=sys.stderr)
        return 2
    if options.list:
        for name, row in rows.items():
            print(f"{name}: {', '.join(each.name for each in row.contestants)}")
        return 0

    failed = False
    interpreters = {"jax": options.jax_python, "torch": options.torch_python}
    with tempfile.TemporaryDirectory() as scratch:
        limits = max(options.parallel, 1), options.seconds, options.timeout
        for results in harness.run(
            rows, harness.Settings(options.device, interpreters, Path(scratch), *limits)
        ):
            print(
                "\n".join(map(json.dumps, results)) if options.json else _table(results), flush=True
            )
            # A peer that cannot run in some setting is a result; wrong outputs are a failure.
            failed |= any("error" in each and (each["ours"] or "rate" in each) for each in results)
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="regular expressions on ROW/CONTESTANT; by default all run")
    add("--skip", action="append", default=[], metavar="PATTERN", help="leave these out")
    add("--list", action="store_true", help="name the rows and contestants, and run nothing")
    add(
        "--device", choices=["cpu", "cuda"], default="cuda" if shutil.which("nvidia-smi") else "cpu"
    )
    add("--jax-python", default=sys.executable, metavar="PATH", help="runs the jax contestants")
    add("--torch-python", default=sys.executable, metavar="PATH", help="runs the torch ones")
    add("--parallel", type=int, default=1, help="how many contestants load and compile at once")
    add("--seconds", type=float, default=5, help="how long each contestant is timed")
    add("--timeout", type=float, default=1200, help="seconds each may take to load and compile")
    add("--json", action="store_true", help="print a JSON line for each result")
    return parser


def _chosen(rows: dict[str, Row], patterns: list[str], skipped: list[str]) -> dict[str, Row]:
    def is_chosen(name: str) -> bool:
        wanted = not patterns or any(re.search(pattern, name) for pattern in patterns)
        return wanted and not any(re.search(pattern, name) for pattern in skipped)

    return {
        name: dataclasses.replace(row, contestants=kept)
        for name, row in rows.items()
        if (kept := [each for each in row.contestants if is_chosen(f"{name}/{each.name}")])
    }


def _table(results: list[dict[str, Any]]) -> str:
    unit = next((each["unit"] for each in results if "unit" in each), "work")
    columns = {
        f"{unit}/s": ("rate", 1, ",.0f"),
        "× best peer": ("speedup", 1, ".2f"),
        "ms a call": ("seconds", 1e3, ",.2f"),
        "first call s": ("first_call", 1, ".1f"),
        "peak GB": ("peak_bytes", 1e-9, ".2f"),
        "difference": ("difference", 1, ".1e"),
    }
    lines = [f"{results[0]['row']:<40}" + "".join(f"{title:>13}" for title in columns)]
    for result in results:
        cells = [
            "-" if result.get(key) is None else format(result[key] * factor, form)
            for key, factor, form in columns.values()
        ]
        remark = f"FAILED: {result['error']}" if "error" in result else result["version"]
        figures = "".join(f"{cell:>13}" for cell in cells)
        lines.append(f"  {result['contestant']:<38}{figures}  {remark}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.exit(main())
