"""The parameter tree: drawing it, its shapes, and access by layer."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

Params = Mapping[str, Any]


@functools.partial(jax.jit, static_argnums=0)
def init_params(model: nn.Module, key: jax.Array) -> Params:
    """Draws float32 parameters for `model` from `key`. Under jit, only those in use are drawn."""
    plain = model.clone(attention="reference", remat=None)
    return plain.init(key, jnp.zeros((1, 1), jnp.int32))["params"]


def param_shapes(model: nn.Module) -> Params:
    """Returns the tree of `jax.ShapeDtypeStruct`s that `model` takes, without allocating it."""
    return jax.eval_shape(lambda: init_params(model, jax.random.key(0)))


def layer_params(params: Params, index: int) -> Params:
    """Returns layer `index` of `params`, counted as in transformers, without the layer axis."""
    encoder = params.get("model", params)
    apart = int("first_layer" in encoder)
    stacked = jax.tree.leaves(encoder.get("layers"))
    index = range(apart + (len(stacked[0]) if stacked else 0))[index]
    if index < apart:
        return encoder["first_layer"]
    return jax.tree.map(lambda leaf: leaf[index - apart], encoder["layers"])
