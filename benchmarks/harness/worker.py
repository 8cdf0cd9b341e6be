"""A contestant's process: it prepares, says so, waits for its turn, and reports its timings."""

import gc
import json
import os
import resource
import statistics
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import all_rows
from benchmarks.harness import files
from benchmarks.harness.programs import ProgramRun, resident_bytes
from benchmarks.harness.rows import Call
from benchmarks.harness.setting import device

REPORT, OUTPUTS = "report.json", "outputs.npz"

# Calls are awaited in bursts of about this many seconds, so that launches overlap as in real use.
_BURST = 0.05
# Past this many seconds, what a first call spends on touching its memory no longer shows.
_SLOW = 10
_COMPARED_VALUES = 2**20


def main(row_name: str, name: str, started: str, seconds: str) -> None:
    # Whatever the libraries print goes to the log, and standard output only says "prepared".
    harness = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    row = all_rows()[row_name]
    contestant = next(each for each in row.contestants if each.name == name)
    idle = _idle_bytes() if "added_bytes" in row.limits and contestant.through else 0

    call = contestant.prepare()
    timer = threading.Timer(contestant.patience or 0, _give_up, [contestant.patience])
    if contestant.patience:
        timer.daemon = True
        timer.start()
    first_call, result = _burst(call, 1)
    timer.cancel()
    first_result = time.time() - float(started) - sum(files.waits)
    program = result if isinstance(result, ProgramRun) else None
    if program:
        first_result, result = program.wall_seconds, program.outputs
    if not callable(result):
        result = _samples(result)
    print("prepared", file=harness, flush=True)

    if not sys.stdin.readline():
        return
    is_enough = first_call > _SLOW and not contestant.warms_up
    times = [first_call] if is_enough else _time(call, float(seconds))
    peak = program.peak_bytes if program else _peak_bytes()
    np.savez(OUTPUTS, *(_samples(result()) if callable(result) else result))
    _report(
        seconds=statistics.median(times),
        fastest=min(times),
        first_result=first_result,
        peak_bytes=peak,
        added_bytes=peak - idle,
        version=f"{contestant.framework} {version(contestant.framework)}",
    )


def _report(**figures: Any) -> None:
    Path(REPORT).write_text(json.dumps(figures))
    sys.stdout.flush()
    os._exit(0)  # Unloading the libraries would take a second for each contestant.


def _give_up(seconds: float) -> None:
    _report(seconds=seconds, is_bound=True)


def _burst(call: Call, calls: int) -> tuple[float, Any]:
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    if isinstance(result, ProgramRun):
        return result.seconds, result
    # Importing a framework that the contestant does without would count against it.
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
    if cuda := _torch_cuda():
        cuda.synchronize()
    return (time.perf_counter() - start) / calls, result


def _time(call: Call, seconds: float) -> list[float]:
    """Returns each burst's seconds per call. It runs for about `seconds`, and at least once."""
    gc.collect()  # A model that the first call loaded must not be held twice.
    deadline = time.perf_counter() + seconds
    warm_up = _burst(call, 1)[0]
    times: list[float] = []
    while time.perf_counter() < deadline:
        times.append(_burst(call, max(round(_BURST / min(times or [warm_up])), 1))[0])
    return times or [warm_up]


def _samples(result: Any) -> list[np.ndarray]:
    arrays = [] if result is None else result if isinstance(result, list | tuple) else [result]
    arrays = (np.asarray(x.detach().cpu().float() if hasattr(x, "detach") else x) for x in arrays)
    # An odd step does not keep hitting the same few channels.
    return [x.ravel()[:: x.size // _COMPARED_VALUES | 1].astype(np.float32) for x in arrays]


def _torch_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _idle_bytes() -> int:
    import jax

    jax.devices()
    return _peak_bytes()


def _peak_bytes() -> int:
    if cuda := _torch_cuda():
        return cuda.max_memory_allocated()
    if device() != "cpu" and (jax := sys.modules.get("jax")):
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    return resident_bytes(resource.getrusage(resource.RUSAGE_SELF))
