"""What a benchmark is made of: rows of one job each, and the contestants that do it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from benchmarks.harness.setting import target

Call = Callable[[], Any]

# The largest root-mean-square difference between contestants, relative to the output's own.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


@dataclasses.dataclass(frozen=True)
class Contestant:
    """One way to do a row's job, in a process of its own.

    Attributes:
        framework: decides the interpreter.
        prepare: loads what it needs and returns the call to time, which need not await the device.
            What the first call returns must agree between contestants: an array, a sequence of
            arrays, or a function that makes those once the clock has stopped. None is not compared.
        through: how flaxmodels is used; None for a peer.
        warms_up: whether the first call does more than later ones, as in compiling. If not, a
            first call that is slow is the only one.
        patience: the seconds after which the first call is given up, and reported as a bound.
        extra: whether only `--all` runs it on a CPU.
    """

    name: str
    framework: Literal["jax", "torch"]
    prepare: Callable[[], Call]
    through: Literal["Python", "command"] | None = None
    warms_up: bool = True
    patience: float | None = None
    extra: bool = False


@dataclasses.dataclass(frozen=True)
class Row:
    """One job, each call of which does `work` `unit`s.

    Attributes:
        targets: how many times as fast we should be as the best peer whose name starts so.
        limits: the most that we should take of "seconds", or of "added_bytes" to an idle process.
        flops: the model FLOPs of a call, as the band needs them.
        bytes_read: the weights that a call has to read.
        extra: whether only `--all` runs it on a CPU.
    """

    name: str
    contestants: Sequence[Contestant]
    work: float
    unit: str = "tokens"
    tolerance: float = TOLERANCES["float32"]
    targets: Mapping[str, float] = dataclasses.field(default_factory=dict)
    limits: Mapping[str, float] = dataclasses.field(default_factory=dict)
    flops: float = 0
    bytes_read: float = 0
    extra: bool = False


def ours(prepare: Callable[..., Call], *arguments: Any, name: str = "flaxmodels") -> Contestant:
    return Contestant(name, "jax", partial(prepare, *arguments), "Python")


def portable(prepare: Callable[..., Call], *arguments: Any) -> list[Contestant]:
    """Returns a TPU's only peer: our own job, given "xla" as its last argument for the back end."""
    contestant = Contestant("xla", "jax", partial(prepare, *arguments, "xla"))
    return [contestant] if target() == "tpu" else []


def peer(name: str, prepare: Callable[..., Call], *arguments: Any, **traits: Any) -> Contestant:
    traits = {"warms_up": name.endswith("compiled"), **traits}
    return Contestant(name, "torch", partial(prepare, *arguments), **traits)
