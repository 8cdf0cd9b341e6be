"""Where a call of flaxmodels spends its time on a CPU, by the kind of XLA's operation.

    python -m benchmarks.profile inference/4x512-float32

`dot` and `dot_general` are matmuls, and so is `multiply_reduce_fusion` in decoding.
"""

import argparse
import collections
import contextlib
import re
import resource
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import jax

from benchmarks import all_rows
from benchmarks.harness import setting

# XLA marks when an operation starts, and when it ends. Loops only contain others.
_MARK = re.compile(r"(end: )?(?!while|call|cond)([a-z][\w\-]*)(\.\d+)?")


def seconds_by_kind(marks: Iterable[tuple[float, str]]) -> collections.Counter[str]:
    """Sums the time by kind of operation. Where operations nest, the innermost one counts."""
    totals: collections.Counter[str] = collections.Counter()
    running: dict[str, str] = {}
    before = 0.0
    for now, name in sorted(marks):
        if mark := _MARK.fullmatch(name):
            if running:
                totals[[*running.values()][-1]] += now - before
            running.pop(name.removeprefix("end: "), None)
            if not mark[1]:
                running[name] = mark[2]
            before = now
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("row", help="one of `python -m benchmarks --list`")
    parser.add_argument("--inputs", type=Path, metavar="FOLDER", help="keep the models there")
    options, tracing = parser.parse_args(), jax.profiler.ProfileOptions()
    tracing.python_tracer_level = 0
    inputs = options.inputs and options.inputs.resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        setting.settle("cpu", inputs or Path(scratch), False)
        call = all_rows()[options.row].contestants[0].prepare()
        jax.block_until_ready(call())
        with jax.profiler.trace(scratch, profiler_options=tracing):
            start, used = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
            jax.block_until_ready(call())
            seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        trace = jax.profiler.ProfileData.from_file(str(next(Path(scratch).rglob("*.xplane.pb"))))
    events = (event for plane in trace.planes for line in plane.lines for event in line.events)
    totals = seconds_by_kind((event.start_ns / 1e9, event.name) for event in events)
    user, system = usage.ru_utime - used.ru_utime, usage.ru_stime - used.ru_stime
    print(f"{seconds:.2f} s, with {system / (user + system):.0%} of the CPU's time in the kernel")
    for kind, spent in totals.most_common(8):
        print(f"{spent / seconds:6.0%}  {kind}")


if __name__ == "__main__":
    main()
