"""Gives cuDNN whole rows, or their blocks, with a bias for what its own masks cannot say."""

import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from flaxmodels.ops.cudnn import fused
from flaxmodels.ops.mask import RESIDUALS, Spec, Window, pad_to_multiple, visible

# Smaller blocks would copy each key more often, and larger ones would form more hidden scores.
_BLOCK = 256
# cuDNN's kernels take keys in tiles of this size.
_TILE = 128
# The backward kernel takes a bias at even lengths only, and aligned rows load faster.
_ALIGNMENT = 8


def in_window(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    spec: Spec,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Attends within a window that is global, or that has a right limit, over whole rows.

    cuDNN's window looks back only. Queries that are moved `right` places later look back on the
    band. `bias` has rows for the places that they leave, too.
    """
    left, right = spec.window
    mask = fused.Mask(bias)
    if right is not None:
        mask = fused.Mask(bias, is_causal=True, left=None if left is None else left + right)
    if not right:
        return fused.attend(query, key, value, mask, spec.scale)
    query = _pad(query, right, 0)
    # A window takes more queries than keys only if it is told the lengths.
    lengths = tuple(jnp.full(len(x), x.shape[1], jnp.int32) for x in (query, key))
    return fused.attend(query, key, value, mask.replace(lengths=lengths), spec.scale)[:, right:]


def with_bias(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, within: Window = (None, None)
) -> jax.Array:
    """Attends under a dense bias. cuDNN visits only the blocks `within` a window of its own."""
    length, (left, right) = query.shape[1], within
    queries, keys = spec.queries.filled(*query.shape[:2]), spec.keys.filled(*key.shape[:2])
    query, key, value, queries, keys = jax.tree.map(
        lambda x: pad_to_multiple(x, _ALIGNMENT), (query, key, value, queries, keys)
    )
    right = right and _round_up(right, _ALIGNMENT)
    shift = right or 0
    mask = visible(jax.tree.map(lambda x: _pad(x, shift, 0), queries), keys, spec.window)
    # A query that sees nothing is shown everything, to stay finite, and is then zeroed.
    sees_any = mask.any(-1, keepdims=True)
    bias = fused.as_bias(mask | ~sees_any, query.dtype)
    # What a remat policy keeps, and is the same in every layer, is moved out of the layers' scan.
    bias, sees_any = (checkpoint_name(x, RESIDUALS) for x in (bias, sees_any))
    output = in_window(query, key, value, spec.replace(window=(left, right)), bias)
    return jnp.where(sees_any[:, shift:, None], output, 0)[:, :length]


def in_blocks(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    """Attends within a narrow band: each block of queries is a row, with the keys in its reach."""
    batch, length = query.shape[:2]
    left, right = spec.window
    assert left is not None and right is not None
    blocks, reach = math.ceil(length / _BLOCK), _round_up(left + _BLOCK + right, _TILE)
    spanned = math.ceil(reach / _BLOCK)

    def own(x: jax.Array) -> jax.Array:
        return pad_to_multiple(x, _BLOCK).reshape(-1, _BLOCK, *x.shape[2:])

    def in_reach(x: jax.Array) -> jax.Array:
        wanted = (blocks + spanned - 1) * _BLOCK
        x = _pad(x, left, wanted - left - x.shape[1]).reshape(batch, -1, _BLOCK, *x.shape[2:])
        runs = jnp.concatenate([x[:, first : first + blocks] for first in range(spanned)], axis=2)
        return jax.lax.collapse(runs[:, :, :reach], 0, 2)

    spec = spec.replace(
        queries=jax.tree.map(own, spec.queries.filled(batch, length)),
        keys=jax.tree.map(in_reach, spec.keys.filled(*key.shape[:2])),
    )
    output = with_bias(own(query), in_reach(key), in_reach(value), spec)
    return output.reshape(batch, -1, *query.shape[2:])[:, :length]


def _pad(x: jax.Array, before: int, after: int) -> jax.Array:
    """Adds zeros to both ends of [batch, time, ...]. A negative number removes tokens."""
    widths = [(0, 0, 0), (before, after, 0), *[(0, 0, 0)] * (x.ndim - 2)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
