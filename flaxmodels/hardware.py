"""The device that the code being traced will run on."""

import functools
from pathlib import Path

import jax
from jax.sharding import AbstractDevice


def target_device() -> AbstractDevice:
    """The ambient mesh's device, which may be absent hardware, or else JAX's default device."""
    if (device := jax.sharding.get_abstract_mesh().abstract_device) is not None:
        return device
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    cores = getattr(default, "core_count", None)
    return AbstractDevice(default.device_kind, cores, default.platform)


@functools.cache
def cpu_has(instructions: str) -> bool:
    """Whether Linux lists this among the features of the host's CPU."""
    features = Path("/proc/cpuinfo")
    return features.exists() and instructions in features.read_text()
