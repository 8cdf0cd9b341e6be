"""The parameter tree: drawing it, its shapes and logical axes, and access by layer."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

Params = Mapping[str, Any]

_INTO_HEADS = ("embed", "heads", "head_dim")
_MATRIX_AXES: dict[str, tuple[str | None, ...]] = {
    "embed_tokens": ("vocab", "embed"),
    "q_proj": _INTO_HEADS,
    "k_proj": _INTO_HEADS,
    "v_proj": _INTO_HEADS,
    "o_proj": ("heads", "head_dim", "embed"),
    "gate_proj": ("embed", "mlp"),
    "up_proj": ("embed", "mlp"),
    "down_proj": ("mlp", "embed"),
    "linear1": ("embed", "mlp"),
    "linear2": ("mlp", "embed"),
    "dense": ("embed", None),
    "decoder": ("vocab", "embed"),
    "classifier": ("embed", None),
}


def init_params(model: nn.Module, key: jax.Array) -> Params:
    """Fresh float32 parameters. Under jit, only the subtrees that are returned are drawn."""
    plain = model.clone(attention="reference", remat=None)
    return jax.jit(plain.init)(key, jnp.zeros((1, 1), jnp.int32))["params"]


def param_shapes(model: nn.Module) -> Params:
    """The tree of `jax.ShapeDtypeStruct`s that the model takes, without allocating it."""
    return jax.eval_shape(lambda: init_params(model, jax.random.key(0)))


def logical_axes(tree: Any) -> Any:
    """For each leaf, a tuple that names its axes as `flaxmodels.sharding` does.

    It goes by the last two keys of a leaf's path, so it serves any tree that holds parameter trees,
    such as an optimizer's state. Vectors and unknown leaves are not split.
    """

    def axes(path: tuple[Any, ...], leaf: Any) -> tuple[str | None, ...]:
        keys = [entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)]
        module, name = [None, None, *keys][-2:]
        stacked = ("layers",) if "layers" in keys else ()
        named = stacked + _MATRIX_AXES.get(module, ()) if name in ("kernel", "embedding") else ()
        return named if len(named) == jnp.ndim(leaf) else (None,) * jnp.ndim(leaf)

    return jax.tree_util.tree_map_with_path(axes, tree)


def layer_params(params: Params, index: int) -> Params:
    """The parameters of layer `index`, counted as in transformers, without the layer axis."""
    encoder = params.get("model", params)
    apart = int("first_layer" in encoder)
    stacked = jax.tree.leaves(encoder.get("layers"))
    index = range(apart + (len(stacked[0]) if stacked else 0))[index]
    if index < apart:
        return encoder["first_layer"]
    return jax.tree.map(lambda leaf: leaf[index - apart], encoder["layers"])
