"""When a layer may hand work on tokens to one of our GPU kernels, and how it does so."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import PartitionSpec

from flaxmodels.ops import hopper
from flaxmodels.ops.per_device import mesh_of, on_each_device
from flaxmodels.sharding import partition_spec


def can_fuse(module: nn.Module, x: jax.Array) -> bool:
    """The kernels need a Hopper GPU, weights that exist, and each token whole on one device."""
    return (
        hopper.unavailable(module.dtype) is None
        and not module.is_initializing()
        and mesh_of(x).shape.get("tensor", 1) == 1
    )


def on_own_rows(
    kernel: Callable[[list, Any], Sequence[jax.Array]], per_token: Sequence[Any], weights: Any
) -> list[jax.Array]:
    """Calls `kernel(rows, weights)` on each device, with all the weights and its own tokens.

    The arrays `per_token` are [batch or 1, time, any]. The kernel takes and returns [tokens, any].
    """
    mesh = mesh_of(per_token[0])

    def on_one_device(per_token: list, weights: Any) -> list[jax.Array]:
        rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), per_token)
        return [y.reshape(*per_token[0].shape[:2], -1) for y in kernel(rows, weights)]

    specs = jax.tree.map(lambda x: partition_spec(("batch",), x.shape, mesh), list(per_token))
    on_all = on_each_device(on_one_device, mesh, (specs, PartitionSpec()), specs[0])
    return on_all(list(per_token), weights)
