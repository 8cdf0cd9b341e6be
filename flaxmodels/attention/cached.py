"""Attention of one token a row, straight on a cache that stacks all layers.

A decoding step is bound by memory, so the keys are neither joined to the new one nor transposed.
Axes: b rows, k key heads, g query heads to a key head, s slots, h head size.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from flaxmodels.attention.api import checked_spec
from flaxmodels.attention.softmax import HIDDEN, RunningSoftmax
from flaxmodels.ops import cpu_matmul
from flaxmodels.ops.device import target_device
from flaxmodels.ops.mask import visible
from flaxmodels.ops.matmul import matmul

# A CPU visits only the filled slots, this many at a time. On an accelerator a loop of unknown
# length would wait for the host in every layer, so it takes all slots at once.
_CPU_SLOTS = 128

_SCORES, _MIXTURE = "bkgh,bksh->bkgs", "bkgs,bksh->bkgh"
_IN_PLACE = {_SCORES: cpu_matmul.times_table, _MIXTURE: cpu_matmul.times_kernel}


def attend_to_stack(
    query: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    layer: jax.Array | int,
    filled: jax.Array,
    **options: Any,
) -> jax.Array:
    """Attends `query` [b, 1, heads, h] to the first `filled` slots of one layer.

    `keys` and `values` are [layers, b, k, s, h], in `query`'s dtype or as its bits.
    """
    _, batch, heads, slots, head_dim = keys.shape
    like_key: Any = jax.ShapeDtypeStruct((batch, slots, heads, head_dim), query.dtype)
    spec = checked_spec(query, like_key, **options)
    mask = visible(spec.queries, spec.keys, spec.window)[:, None]
    grouped = query.reshape(batch, heads, -1, head_dim)
    size = min(_CPU_SLOTS, slots) if target_device().platform == "cpu" else slots
    reads_in_place = (
        cpu_matmul.applies()
        and grouped.shape[2] <= cpu_matmul.FEW_ROWS
        and size % cpu_matmul.RUN == head_dim % cpu_matmul.RUN == 0
    )

    def times(subscripts: str, x: jax.Array, stack: jax.Array, start: Any) -> jax.Array:
        corner = [jnp.uint32(index) for index in (layer, 0, 0, start, 0)]
        part = jax.lax.dynamic_slice(stack, corner, (1, batch, heads, size, head_dim))[0]
        part = part.view(query.dtype)
        if reads_in_place:
            operands = (y.astype(query.dtype).astype(jnp.float32) for y in (x, part))
            return jax.vmap(jax.vmap(_IN_PLACE[subscripts]))(*operands)
        return matmul(functools.partial(jnp.einsum, subscripts), x, part, query.dtype, jnp.float32)

    def add_chunk(index: Any, softmax: RunningSoftmax) -> RunningSoftmax:
        # The last chunk moves back to fit, and then hides the slots that it would see twice.
        start = jnp.minimum(index * size, slots - size)
        seen = jax.lax.dynamic_slice_in_dim(mask, start, size, axis=3)
        seen &= start + jnp.arange(size) >= index * size
        scores = times(_SCORES, grouped, keys, start) * spec.scale
        if spec.soft_cap is not None:
            scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
        scores = jnp.where(seen, scores, HIDDEN)
        return softmax.add(scores, lambda weights: times(_MIXTURE, weights, values, start))

    softmax = RunningSoftmax.start(grouped.shape)
    if size == slots:
        softmax = add_chunk(0, softmax)
    else:
        softmax = jax.lax.fori_loop(0, -(-filled // size), add_chunk, softmax)
    return (softmax.output * softmax.inverse_sum).reshape(query.shape).astype(query.dtype)
