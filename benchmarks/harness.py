"""Runs contestants in processes of their own, and compares their outputs and their speed."""

import dataclasses
import json
import os
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint import SCRATCH_VARIABLE
from benchmarks.rows import Contestant, Row

# The checkout goes last on the path, or its flaxmodels folder would hide an installed wheel.
_START_WORKER = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from benchmarks.worker import main; main(*sys.argv[2:])"
)


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    interpreters: Mapping[str, str]
    scratch: Path
    parallel: int
    seconds: float
    timeout: float


def run(rows: Mapping[str, Row], settings: Settings) -> Iterator[list[dict[str, Any]]]:
    """Yields each row's results. Contestants prepare in waves, then are timed one at a time."""
    jobs = [(name, each) for name, row in rows.items() for each in row.contestants]
    finished: dict[str, list[_Worker]] = {name: [] for name in rows}
    for first in range(0, len(jobs), settings.parallel):
        wave = [
            _Worker(name, contestant, settings, settings.scratch / str(number))
            for number, (name, contestant) in enumerate(jobs[first:][: settings.parallel], first)
        ]
        try:
            for worker in wave:
                worker.await_prepared()
            for worker in wave:
                worker.time()
                finished[worker.row].append(worker)
                if len(finished[worker.row]) == len(rows[worker.row].contestants):
                    yield _judge(rows[worker.row], finished[worker.row])
        finally:
            for worker in wave:
                worker.stop()


class _Worker:
    def __init__(self, row: str, contestant: Contestant, settings: Settings, stem: Path) -> None:
        self.row, self.contestant = row, contestant
        self.outputs, self.log = stem.with_suffix(".npz"), stem.with_suffix(".log")
        self.report: dict[str, Any] = {}
        environment = {
            "JAX_PLATFORMS": "cuda,cpu" if settings.device == "cuda" else "cpu",
            # Prepared contestants share the GPU, and none may start from an earlier run's cache.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            **os.environ,
            SCRATCH_VARIABLE: str(settings.scratch),
        }
        arguments = Path(__file__).parents[1], settings.device, row, contestant.name
        command = [settings.interpreters[contestant.framework], "-P", "-c", _START_WORKER]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, (*arguments, self.outputs, settings.seconds))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
            )
        self.timer = threading.Timer(settings.timeout, self._give_up)
        self.timer.start()

    def await_prepared(self) -> None:
        assert self.process.stdout is not None
        self.prepared = bool(self.process.stdout.readline())
        self.timer.cancel()

    def time(self) -> None:
        reply, _ = self.process.communicate("go\n" if self.prepared else None)
        last_words = self.log.read_text(errors="replace").strip().splitlines()[-1:]
        killed = self.process.returncode < 0 or not last_words
        error = "killed: out of time or memory" if killed else last_words[0]
        self.report = json.loads(reply) if reply else {"error": error}

    def stop(self) -> None:
        self.timer.cancel()
        self.process.kill()
        self.process.wait()

    def _give_up(self) -> None:
        # One that has written its outputs is only waiting for its turn.
        if not self.outputs.exists():
            self.process.kill()


def _judge(row: Row, workers: Sequence[_Worker]) -> list[dict[str, Any]]:
    """Each report, with its rate, its speed over the best peer's, and its outputs' difference."""
    timed = [worker for worker in workers if "seconds" in worker.report]
    peers = [worker for worker in timed if not worker.contestant.ours]
    for worker in timed:
        report = worker.report
        report["rate"], report["unit"] = row.work / report["seconds"], row.unit
        if peers:
            report["speedup"] = min(peer.report["seconds"] for peer in peers) / report["seconds"]
        if peers and worker is not peers[0]:
            report["difference"] = _difference(worker.outputs, peers[0].outputs)
            if report["difference"] is not None and not report["difference"] <= row.tolerance:
                report["error"] = f"its outputs differ from those of {peers[0].contestant.name}"
    return [
        {"row": each.row, "contestant": each.contestant.name, "ours": each.contestant.ours}
        | each.report
        for each in workers
    ]


def _difference(found: Path, expected: Path) -> float | None:
    """The worst root-mean-square difference of any output, relative to the expected one."""
    with np.load(found) as ours, np.load(expected) as theirs:
        if not ours.files:
            return None
        if {key: x.shape for key, x in ours.items()} != {k: x.shape for k, x in theirs.items()}:
            return float("inf")
        errors = [np.linalg.norm(ours[key] - x) / np.linalg.norm(x) for key, x in theirs.items()]
    return float(np.max(errors)) if errors else None
