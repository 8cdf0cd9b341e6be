"""Settles `remat=auto` and `unroll=auto`: the fastest choice that fits the devices' memory."""

import dataclasses
import itertools

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh

from flaxmodels.configs.run import RunConfig
from flaxmodels.ops.device import local_device
from flaxmodels.train.chips import known_chip
from flaxmodels.train.objectives.base import Objective, with_layer_settings
from flaxmodels.train.planning.memory import MemoryEstimate

_FASTEST_FIRST = ("none", "save_matmuls", "save_attention", "full")
# The estimate may be a fifth off, and running out of memory costs more than recomputing does.
_MARGIN = 1.2


def fitted_to_memory(
    config: RunConfig, mesh: Mesh | AbstractMesh, objective: Objective, estimate: MemoryEstimate
) -> tuple[RunConfig, Objective]:
    """Returns `config` and `objective` under the `remat` and `unroll` that `estimate` allows."""
    usable = estimate.usable if estimate.knows_batch else 0
    remat, unroll = fastest_that_fits(config, mesh, estimate, usable)
    fitted = dataclasses.replace(config, remat=remat, unroll=unroll)  # type: ignore[arg-type]
    if usable and fitted != config:
        return fitted, objective.with_model(with_layer_settings(objective.model, remat, unroll))
    return fitted, objective


def fastest_that_fits(
    config: RunConfig, mesh: Mesh | AbstractMesh, estimate: MemoryEstimate, usable: int
) -> tuple[str, bool]:
    """Returns the first `remat` and `unroll` that fit in `usable` bytes, or else the leanest.

    If `usable` is 0, as on a CPU, `auto` keeps every activation and scans over the layers.
    """
    device = mesh.abstract_mesh.abstract_device
    on_gpu = device is not None and device.platform == "gpu"
    remats = _FASTEST_FIRST if config.remat == "auto" else (config.remat,)
    unrolls = (True, False)[not on_gpu :] if config.unroll == "auto" else (config.unroll,)
    if not usable:
        return remats[0], unrolls[-1]
    choices = list(itertools.product(remats, unrolls))
    fitting = (x for x in choices[:-1] if _MARGIN * sum(estimate.parts(*x).values()) <= usable)
    return next(fitting, choices[-1])


def usable_bytes(mesh: Mesh | AbstractMesh) -> int:
    """Returns the memory of one device, the same on all hosts. It is 0 if that is not known."""
    target = mesh.abstract_mesh.abstract_device
    if target is None:
        return 0
    device = local_device(target) if isinstance(mesh, Mesh) else None
    if device and (limit := (device.memory_stats() or {}).get("bytes_limit")):
        if not mesh.is_multi_process:
            return limit
        # Hosts that chose differently would run different programs. MiB fit in 32 bits.
        return int(multihost_utils.process_allgather(np.int32(limit >> 20)).min()) << 20
    return chip.usable_bytes if (chip := known_chip(target.device_kind)) else 0
