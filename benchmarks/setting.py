"""What all processes of one run share. It travels in their environment."""

import os
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_DEVICE, _INPUTS, _QUICK = (f"FLAXMODELS_BENCHMARK_{x}" for x in ("DEVICE", "INPUTS", "QUICK"))


def settle(device: str, inputs: Path, quick: bool) -> None:
    inputs = inputs.absolute() / ("quick" if quick else "full")
    os.environ.update({_DEVICE: device, _INPUTS: str(inputs), _QUICK: "1" if quick else ""})


def device() -> str:
    """Either "cpu" or "cuda"."""
    return os.environ[_DEVICE]


def inputs_folder() -> Path:
    return Path(os.environ[_INPUTS])


def is_quick() -> bool:
    return bool(os.environ[_QUICK])


def by_device(cpu: T, cuda: T) -> T:
    return cuda if device() == "cuda" else cpu


def usual_dtype() -> str:
    return by_device("float32", "bfloat16")


def our_attention() -> str:
    """Our best setting: on a GPU, our own kernels have to be asked for."""
    return by_device("auto", "gpu")
