"""Caps on memory and time, and damaged files, for fuzzing the readers that we wrote ourselves."""

import contextlib
import json
import os
import resource
import signal
import sys
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from flaxmodels.errors import UserError


def fuzz(examples=50):
    """Returns settings for a seeded, quick run. FLAXMODELS_FUZZ=N tries N fresh examples."""
    longer = int(os.environ.get("FLAXMODELS_FUZZ", 0))
    return settings(
        max_examples=longer or examples,
        derandomize=not longer,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@contextlib.contextmanager
def capped(megabytes=512, seconds=5):
    """Fails a block that takes so much more memory, or so much CPU time. UserError is no failure.

    CPU time does not depend on the machine's load. Import and warm up before the block: a new
    thread's stack counts as memory. Memory is capped on Linux only.
    """

    def out_of_time(*_):
        raise _OutOfTime(f"Took more than {seconds} s of CPU time.")

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), limits[1]))
    handler = signal.signal(signal.SIGPROF, out_of_time)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except UserError as error:
        if isinstance(error.__cause__ or error.__context__, MemoryError):
            raise
    except _OutOfTime as error:
        raise AssertionError(error) from error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


class _OutOfTime(BaseException):
    """No `except Exception` in the code under test can swallow this."""


@st.composite
def damaged(draw, data, pieces=()):
    """Draws `data` cut short, or with up to three spans replaced by random bytes or `pieces`."""
    if draw(st.integers(0, 4)) == 0:
        return data[: draw(st.integers(0, len(data)))]
    insertions = st.binary(max_size=4) | st.sampled_from([b"\xff" * 8, b"\0" * 8, *pieces])
    for _ in range(draw(st.integers(1, 3))):
        start, new = draw(st.integers(0, len(data))), draw(insertions)
        data = data[:start] + new + data[start + draw(st.sampled_from([0, 1, len(new)])) :]
    return data


odd_values = st.sampled_from(
    [None, True, -1, 0, 10**12, 10**400, 0.5, float("nan"), float("inf"), "", "x", "\ud800"]
) | st.sampled_from(["[]", "[[]]", "[null]", "[1]", '["x"]', "{}", '{"x": 1}']).map(json.loads)


@st.composite
def altered(draw, value):
    """Draws `value` with one part, at any depth, missing or replaced by one of `odd_values`."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 7)) == 7:
        return draw(odd_values)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 7)) == 7:
        del copy[key]
    else:
        copy[key] = draw(altered(value[key]))
    return copy
