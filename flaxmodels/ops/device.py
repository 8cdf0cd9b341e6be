"""The device that the code being traced will run on."""

import functools
import re
from pathlib import Path

import jax
from jax.sharding import AbstractDevice

# A card that is compiled for in its absence is known by its name alone.
_CAPABILITIES = {
    r"A100|A800|A30": (8, 0),
    r"A10G?|A40": (8, 6),
    r"L4|L40S?": (8, 9),
    r"G?H(100|200|800|20)": (9, 0),
    r"G?B200": (10, 0),
}


def target_device() -> AbstractDevice:
    """Returns the ambient mesh's device, which may be absent hardware, or else JAX's default."""
    if (device := jax.sharding.get_abstract_mesh().abstract_device) is not None:
        return device
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    cores = getattr(default, "core_count", None)
    return AbstractDevice(default.device_kind, cores, default.platform)


def local_device(target: AbstractDevice) -> jax.Device | None:
    """Returns one of this host's devices of the target's kind, or None if the host has none."""
    return next((x for x in jax.local_devices() if x.device_kind == target.device_kind), None)


def compute_capability() -> tuple[int, int]:
    """Returns the target's CUDA compute capability, or (0, 0) if it is no known NVIDIA GPU."""
    target = target_device()
    # An AMD card reports a name here, such as gfx942.
    reported = getattr(local_device(target), "compute_capability", "")
    if found := re.fullmatch(r"(\d+)\.(\d+)", reported):
        return int(found[1]), int(found[2])
    for names, capability in _CAPABILITIES.items():
        if re.match(rf"NVIDIA ({names})\b", target.device_kind):
            return capability
    return 0, 0


@functools.cache
def cpu_has(instructions: str) -> bool:
    """Returns whether Linux lists `instructions` among the features of the host's CPU."""
    features = Path("/proc/cpuinfo")
    return features.exists() and instructions in features.read_text()
