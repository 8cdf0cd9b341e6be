"""Contestants that are whole programs, such as the `flaxmodels` command."""

import dataclasses
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.files import new_path
from benchmarks.harness.rows import Call, Contestant


@dataclasses.dataclass(frozen=True)
class ProgramRun:
    """The figures of a program that a call ran, which count in place of the worker's own."""

    seconds: float
    wall_seconds: float
    peak_bytes: int
    printed: str
    outputs: Call | None = None


def run(arguments: Sequence[Any], environment: Mapping[str, str] = os.environ) -> ProgramRun:
    start = time.perf_counter()
    words = list(map(str, arguments))
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=environment, text=True) as process:
        printed = "".join(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), words)
    return ProgramRun(seconds, seconds, resident_bytes(usage), printed)


def resident_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def command(
    arguments: Callable[[Path], Sequence[Any]], outputs: Callable[[Any, Path], Any] | None = None
) -> Contestant:
    """`flaxmodels ARGUMENTS`, first with an empty compilation cache, then with what that left.

    Both functions are given a new path to write to, and `outputs` the JSON that was printed.
    """

    def prepare() -> Call:
        environment = {key: x for key, x in os.environ.items() if "_CACHE" not in key}
        environment["JAX_COMPILATION_CACHE_DIR"] = str(new_path())

        def call() -> ProgramRun:
            out = new_path()
            words = [*arguments(out), *["--json"] * bool(outputs)]
            ran = run([sys.executable, "-P", "-m", "flaxmodels", *words], environment)
            read = outputs and (lambda: outputs(json.loads(ran.printed), out))
            return dataclasses.replace(ran, outputs=read)

        return call

    return Contestant("flaxmodels-command", "jax", prepare, "command")
