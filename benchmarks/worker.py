"""A contestant's process: it prepares, says so, waits for its turn, and reports its timings."""

import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

from benchmarks import all_rows
from benchmarks.rows import SelfTimed

# Calls are awaited in bursts of about this many seconds, so that launches overlap as in real use.
_BURST = 0.05
_COMPARED_VALUES = 2**20


def main(device: str, row: str, name: str, outputs_file: str, seconds: str) -> None:
    # Whatever the libraries print goes to the log, and standard output carries reports alone.
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    contestant = next(each for each in all_rows(device)[row].contestants if each.name == name)
    runtime = _Jax() if contestant.framework == "jax" else _Torch(device)

    call = contestant.prepare()
    first_call, result = _burst(call, runtime.wait, 1)
    release = f"{contestant.framework} {version(contestant.framework)}"
    if isinstance(result, SelfTimed):
        release, result = result.version, None
    results = [] if result is None else result if isinstance(result, list | tuple) else [result]
    np.savez(outputs_file, *(_sample(runtime.to_numpy(array)) for array in results))
    del result, results
    print("{}", file=reports, flush=True)

    if not sys.stdin.readline():
        return
    times = _time(call, runtime.wait, float(seconds))
    on_gpu = device == "cuda" and not contestant.in_child
    report = {
        "seconds": statistics.median(times),
        "fastest": min(times),
        "first_call": first_call,
        "peak_bytes": runtime.peak_bytes() if on_gpu else _peak_resident_bytes(contestant.in_child),
        "version": release,
    }
    print(json.dumps(report), file=reports, flush=True)


class _Jax:
    def wait(self, result: Any) -> None:
        import jax

        jax.block_until_ready(result)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def peak_bytes(self) -> int:
        import jax

        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


class _Torch:
    def __init__(self, device: str) -> None:
        import torch

        self.cuda, self.device = torch.cuda, device

    def wait(self, result: Any) -> None:
        if self.device == "cuda":
            self.cuda.synchronize()

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.detach().cpu().float().numpy() if hasattr(array, "detach") else np.array(array)

    def peak_bytes(self) -> int:
        return self.cuda.max_memory_allocated()


def _burst(call: Callable[[], Any], wait: Callable[[Any], None], calls: int) -> tuple[float, Any]:
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    if isinstance(result, SelfTimed):
        return result.seconds, result
    wait(result)
    return (time.perf_counter() - start) / calls, result


def _time(call: Callable[[], Any], wait: Callable[[Any], None], seconds: float) -> list[float]:
    """The seconds a call of each burst, over about `seconds` but at least one call."""
    deadline = time.perf_counter() + seconds
    warm_up = _burst(call, wait, 1)[0]
    times: list[float] = []
    while time.perf_counter() < deadline:
        times.append(_burst(call, wait, max(round(_BURST / min(times or [warm_up])), 1))[0])
    return times or [warm_up]


def _sample(array: np.ndarray) -> np.ndarray:
    # An odd step does not keep hitting the same few channels.
    return array.ravel()[:: array.size // _COMPARED_VALUES | 1].astype(np.float32)


def _peak_resident_bytes(in_child: bool) -> int:
    peak = resource.getrusage(
        resource.RUSAGE_CHILDREN if in_child else resource.RUSAGE_SELF
    ).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
