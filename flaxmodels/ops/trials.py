"""Runs each kernel's check in a process of its own, where a crash or a hang harms nothing."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax

logger = logging.getLogger(__name__)

# The check ends its output with one of these lines. No exit status alone counts as a pass.
PASSED, WRONG = "verdict: passed", "verdict: wrong: "

_PROGRAM = ("-m", "flaxmodels.diagnosis.first_use")


class Verdict(NamedTuple):
    """What came of one kernel's check.

    Attributes:
        doubt: why the kernel is not to be used, or None if it matched the reference.
        is_conclusive: whether the check came as far as a result.
        time: when it ended, in seconds since the epoch, or 0 if there was no check to run.
    """

    doubt: str | None
    is_conclusive: bool = False
    time: float = 0.0


def run(kernels: Sequence[str], card: jax.Device, seconds: float) -> dict[str, Verdict]:
    """Checks the `kernels` on `card` side by side, and stops those that take over `seconds`."""
    logger.info(f"Checking GPU kernels against the reference, for up to {seconds:g} seconds.")
    deadline = time.monotonic() + seconds
    verdicts = _run_together(kernels, card, seconds, deadline)
    # Together they may have run out of the memory that the caller leaves.
    for name, verdict in verdicts.items():
        if len(kernels) > 1 and not verdict.is_conclusive and time.monotonic() < deadline:
            again = _run_together([name], card, seconds, deadline)[name]
            verdicts[name] = again if again.is_conclusive else verdict
    return verdicts


def _run_together(
    kernels: Sequence[str], card: jax.Device, seconds: float, deadline: float
) -> dict[str, Verdict]:
    with contextlib.ExitStack() as stack:
        try:
            waits = {name: stack.enter_context(_started(name, card, seconds)) for name in kernels}
        except OSError as error:
            return dict.fromkeys(
                kernels, Verdict(f"its check did not start: {error}", time=time.time())
            )
        return {name: wait(deadline)._replace(time=time.time()) for name, wait in waits.items()}


@contextlib.contextmanager
def _started(kernel: str, card: jax.Device, seconds: float) -> Iterator[Callable[[float], Verdict]]:
    """Yields a function that waits for the verdict until a deadline."""
    environment = {
        **{name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name},
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "JAX_PLATFORMS": "cuda" if card.platform == "gpu" else card.platform,
        # The caller holds three quarters of the card.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    arguments = map(str, (kernel, card.local_hardware_id, card.device_kind, seconds))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", *_PROGRAM, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            process_group=0,
        )

        def wait(deadline: float) -> Verdict:
            try:
                status = process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                return Verdict(f"its check took over {seconds:g} seconds")
            log.seek(0)
            return _verdict(status, log.read().strip().splitlines())

        try:
            yield wait
        finally:
            if process.poll() is None:
                # The compiler's own programs go with it. One that is stuck in the driver is left.
                os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)


def _verdict(status: int, lines: list[str]) -> Verdict:
    if wrong := [line for line in lines if line.startswith(WRONG)]:
        return Verdict(wrong[0].removeprefix(WRONG), is_conclusive=True)
    if status == 0 and PASSED in lines:
        return Verdict(None, is_conclusive=True)
    logger.debug("\n".join(lines))
    causes = [signal.strsignal(-status)] if status < 0 else []
    causes += [line[:200] for line in lines[-1:]]
    return Verdict(": ".join(filter(None, ["its check crashed", *causes])))
