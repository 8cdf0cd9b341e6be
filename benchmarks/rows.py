"""What a benchmark is made of: rows of one job each, and the contestants that do it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

# The largest root-mean-square difference between contestants, relative to the output's own.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


@dataclasses.dataclass(frozen=True)
class Contestant:
    """One way to do a row's job, in a process of its own.

    Attributes:
        framework: decides the interpreter, and how the device is awaited and its memory read.
        prepare: loads what it needs and returns the call to time, which need not await the device.
            The first call is timed apart. What it returns, an array or a sequence of arrays, must
            agree between contestants; None is not compared.
        ours: whether this is flaxmodels and not a peer.
        in_child: whether the call runs a command, whose memory on the host is then reported.
    """

    name: str
    framework: Literal["jax", "torch"]
    prepare: Callable[[], Callable[[], Any]]
    ours: bool = False
    in_child: bool = False


@dataclasses.dataclass(frozen=True)
class SelfTimed:
    """What a call returns if it runs a program that reports its own time."""

    seconds: float
    version: str


@dataclasses.dataclass(frozen=True)
class Row:
    """One job, each call of which does `work` `unit`s."""

    name: str
    contestants: Sequence[Contestant]
    work: float
    tolerance: float
    unit: str = "tokens"


def our_attention() -> str:
    """Our best setting: on a GPU, our own kernels have to be asked for."""
    import jax

    return "gpu" if jax.default_backend() == "gpu" else "auto"
