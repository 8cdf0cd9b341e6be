"""Runs the parts one after the other within a time budget, and keeps their summary."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.machine import CHECKOUT
from benchmarks.machine.parts import Part, benchmarks
from benchmarks.machine.summary import CUT, FAILED, NO_TIME, PASSED, RESULTS, RUNNING, Summary

# A part may overrun its share of the time left by this factor, at the cost of the later ones.
_OVERRUN = 2
# Contestants that are not ready this long before a part's end are dropped, and the rest are timed.
_TIMING_SHARE, _MOST_TIMING_SECONDS = 0.25, 60
_SECONDS_TO_STOP, _SECONDS_BETWEEN_UPDATES = 5, 2


class Runner:
    def __init__(self, out: Path, summary: Summary, minutes: float) -> None:
        self._out, self._summary = out, summary
        self._deadline = time.monotonic() + 60 * minutes

    def run_all(self, parts: Sequence[Part]) -> None:
        """Runs every part, even if an earlier one fails."""
        for number, part in enumerate(parts):
            share = part.share / sum(each.share for each in parts[number:])
            self.run(part, min(_OVERRUN * share, 1))

    def run(self, part: Part, share: float = 1) -> bool:
        """Runs a part for at most a share of the time left, and returns whether it passed."""
        outcome, start = self._summary.outcomes[part.name], time.monotonic()
        limit, command, earlier = share * (self._deadline - start), part.command, outcome.seconds
        if limit <= 0:
            outcome.state = NO_TIME
            return False
        print(f"Running {part.name} for at most {limit:.0f} s.", flush=True)
        outcome.state = RUNNING
        if part.is_benchmark:
            listed = _output([*command, "--list"]).splitlines()
            outcome.rows = [line.partition(": ")[0] for line in listed]
            timing = min(_TIMING_SHARE * limit, _MOST_TIMING_SECONDS)
            command = [*command, f"--prepare-within={limit - timing}"]
        with started(command, outcome.log, part.environment) as process:
            while process.poll() is None and (left := start + limit - time.monotonic()) > 0:
                self._summary.write()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, _SECONDS_BETWEEN_UPDATES))
                outcome.seconds = earlier + time.monotonic() - start
            outcome.state = {None: CUT, 0: PASSED}.get(process.returncode, FAILED)
        if part.is_benchmark:
            self._summary.table = _output(benchmarks(self._out / RESULTS, "--no-run"))
        self._summary.write()
        return outcome.state == PASSED


@contextlib.contextmanager
def started(
    command: Sequence[str], log: Path, environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a command that adds to `log`, and ends it and its children after the block."""
    with log.open("ab") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(
            command, cwd=CHECKOUT, env={**os.environ, **environment}, process_group=0, **streams
        )
    try:
        yield process
    finally:
        # The benchmarks end their contestants on SIGTERM, which frees the device for the next part.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, ending)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_STOP)


def _output(command: Sequence[str]) -> str:
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
