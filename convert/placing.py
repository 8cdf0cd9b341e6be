"""Puts host arrays on their devices, so that the host holds little at a time."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def place(host: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    if sharding is None:
        return jax.device_put(host)
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)


def place_layers(layers: Iterable[Any], like: Any) -> Any:
    """Stacks pytrees of host arrays on the devices, one at a time.

    `like` is the result as `ShapeDtypeStruct`s, with their shardings or none.
    """
    stacks = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), like)
    for index, layer in enumerate(layers):

        def insert(stack: jax.Array, host: np.ndarray, like: Any, index: int = index) -> jax.Array:
            placed = place(host.reshape(1, *like.shape[1:]), like.sharding)
            return _with_layer(stack, placed, index)

        stacks = jax.block_until_ready(jax.tree.map(insert, stacks, layer, like))
    return stacks


@functools.partial(jax.jit, donate_argnums=0)
def _with_layer(stack: jax.Array, layer: jax.Array, index: int) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, layer, index, axis=0)
