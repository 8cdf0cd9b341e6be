"""Runs contestants in processes of their own, and compares their outputs."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.rows import Contestant, Row
from benchmarks.harness.setting import is_quick, is_rehearsal, jax_platforms
from benchmarks.harness.worker import OUTPUTS, REPORT

# A row's own fields, with each contestant's report under "contestants".
Result = dict[str, Any]

# The checkout goes last on the path, or its flaxmodels folder would hide an installed wheel.
_START_WORKER = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from benchmarks.harness.worker import main; main(*sys.argv[2:])"
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to run contestants. Each has `timeout`, and must prepare by the monotonic `deadline`."""

    interpreters: Mapping[str, str]
    parallel: int
    seconds: float
    timeout: float
    deadline: float = math.inf


def run(rows: Mapping[str, Row], settings: Settings) -> Iterator[Result]:
    """Yields each row's result. Contestants prepare in waves, then are timed one at a time."""
    jobs = [(name, each) for name, row in rows.items() for each in row.contestants]
    finished: list[_Worker] = []
    for first in range(0, len(jobs), settings.parallel):
        with contextlib.ExitStack() as stack:
            wave = [
                stack.enter_context(contextlib.closing(_Worker(name, contestant, settings)))
                for name, contestant in jobs[first:][: settings.parallel]
            ]
            for worker in wave:
                worker.preparing.join()
            for worker in wave:
                worker.time()
                finished.append(worker)
                if len(finished) == len((row := rows[worker.row]).contestants):
                    reports = [each.report for each in finished]
                    compare(reports, [each.outputs for each in finished], row.tolerance)
                    about = {"name": worker.row, "contestants": reports, "quick": is_quick()}
                    yield vars(row) | about
                    finished = []


class _Worker:
    def __init__(self, row: str, contestant: Contestant, settings: Settings) -> None:
        self.row, self._timeout, self._started = row, settings.timeout, time.time()
        self._preparing_limit = min(settings.timeout, settings.deadline - time.monotonic())
        self.report: dict[str, Any] = {"name": contestant.name, "through": contestant.through}
        self.outputs: list[np.ndarray] = []
        self._folder = Path(tempfile.mkdtemp(prefix="contestant-"))
        environment = {
            "JAX_PLATFORMS": jax_platforms(),
            # Prepared contestants share the GPU, and none may start from an earlier run's cache.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            # Only the peers heed OMP_NUM_THREADS.
            **{key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"},
        }
        if is_rehearsal():
            # Compiling for a CPU would take minutes, and show nothing about a GPU.
            environment |= {"JAX_PLATFORMS": "cpu", "TORCHDYNAMO_DISABLE": "1"}
        python = settings.interpreters[contestant.framework]
        arguments = Path(__file__).parents[2], row, contestant.name, self._started, settings.seconds
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [python, "-P", "-c", _START_WORKER, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                env=environment,
                text=True,
                process_group=0,
            )
        self.preparing = threading.Thread(target=self._prepare)
        self.preparing.start()

    def _prepare(self) -> None:
        assert self._process.stdout is not None
        with self._time_limit(self._preparing_limit):
            self._is_prepared = bool(self._process.stdout.readline())

    def time(self) -> None:
        with self._time_limit(self._timeout):
            self._process.communicate("go\n" if self._is_prepared else None)
        self.report["spent"] = time.time() - self._started
        if not (self._folder / REPORT).exists():
            log = (self._folder / "log").read_text(errors="replace").strip()[-2000:]
            killed = self._process.returncode < 0 or not log
            error = "killed: out of time or memory" if killed else log.splitlines()[-1]
            self.report |= {"error": error, "log": log}
            return
        self.report |= json.loads((self._folder / REPORT).read_text())
        if not self.report.get("is_bound"):
            with np.load(self._folder / OUTPUTS) as outputs:
                self.outputs = list(outputs.values())

    def close(self) -> None:
        self._kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    @contextlib.contextmanager
    def _time_limit(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self._kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _kill(self) -> None:
        """Kills the worker, and the programs that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def compare(
    reports: Sequence[dict[str, Any]], outputs: Sequence[list[np.ndarray]], tolerance: float
) -> None:
    """Adds to each report how far its outputs are from those of the first peer that has some."""
    having = [(report, arrays) for report, arrays in zip(reports, outputs, strict=True) if arrays]
    reference, expected = next((each for each in having if not each[0]["through"]), (None, []))
    for report, found in having:
        if reference and report is not reference:
            report["difference"] = _difference(found, expected)
            if not report["difference"] <= tolerance:
                report["error"] = f"its outputs differ from those of {reference['name']}"


def _difference(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """Returns the worst root-mean-square difference of any output, relative to its size."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return float("inf")
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.linalg.norm(x - y) / (np.linalg.norm(y) or 1) for x, y in pairs]))
