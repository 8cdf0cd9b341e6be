"""What all processes of one run share. It travels in their environment."""

import importlib.util
import os
import shutil
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

DEVICES = "cpu", "cuda", "tpu"

_TARGET, _INPUTS, _QUICK, _REHEARSAL = (
    f"FLAXMODELS_BENCHMARK_{x}" for x in ("DEVICE", "INPUTS", "QUICK", "REHEARSAL")
)
_REHEARSAL_SHRINKS = 32


def detected_device() -> str:
    """Returns this machine's device, without taking hold of it."""
    if shutil.which("nvidia-smi"):
        return "cuda"
    has_chips = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
    return "tpu" if has_chips and importlib.util.find_spec("libtpu") else "cpu"


def settle(target: str, inputs: Path, quick: bool, rehearsal: bool = False) -> None:
    quick |= rehearsal
    os.environ.update(
        {
            _TARGET: target,
            _INPUTS: str(inputs.absolute() / ("quick" if quick else "full")),
            _QUICK: "1" * quick,
            _REHEARSAL: "1" * rehearsal,
        }
    )


def target() -> str:
    """Returns the one of `DEVICES` that the rows are made for."""
    return os.environ[_TARGET]


def device() -> str:
    """Returns the one of `DEVICES` that the rows run on."""
    return "cpu" if is_rehearsal() else target()


def jax_platforms() -> str:
    """Returns JAX_PLATFORMS, under which a broken accelerator is an error and not a slow CPU."""
    return "cpu" if device() == "cpu" else f"{device()},cpu"


def inputs_folder() -> Path:
    return Path(os.environ[_INPUTS])


def is_quick() -> bool:
    return bool(os.environ[_QUICK])


def is_rehearsal() -> bool:
    """Returns whether a CPU runs an accelerator's rows, at tiny sizes."""
    return bool(os.environ[_REHEARSAL])


def scaled(tokens: int) -> int:
    """Returns a number of tokens, shrunk in a rehearsal."""
    return max(tokens // _REHEARSAL_SHRINKS, 1) if is_rehearsal() else tokens


def by_device(cpu: T, accelerator: T) -> T:
    return cpu if target() == "cpu" else accelerator


def usual_dtype() -> str:
    return by_device("float32", "bfloat16")
