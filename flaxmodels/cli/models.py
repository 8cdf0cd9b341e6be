"""How a command loads its model onto this machine's devices."""

from typing import Any


def load_options(parameters: dict[str, Any], split: bool = False) -> dict[str, Any]:
    """The keywords of `load` among a command's parameters, and a mesh of all local devices.

    Each device holds a copy of the model, or with `split` a part, so that a large one fits.
    """
    import jax

    from flaxmodels.sharding import make_mesh

    devices = jax.local_devices()
    mesh = make_mesh(fsdp=1, tensor=len(devices) if split else 1, devices=devices)
    options = {name: parameters[name] for name in ("dtype", "quantize", "revision", "base")}
    return options | {"mesh": mesh if len(devices) > 1 else None}
