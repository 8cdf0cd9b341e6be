"""Gives cuDNN each document of a long row as a sequence, so that it visits no other's keys.

cuDNN takes a fixed number of sequences, each of them one run of tokens. Whether the segment ids
are of that kind is known only at run time, so the program holds a second back end for the others.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxmodels.ops.cudnn import fused
from flaxmodels.ops.mask import PADDING, Attend, Spec


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, slots: int, otherwise: Attend
) -> jax.Array:
    """Attends globally or causally, through cuDNN if no row has more than `slots` documents.

    Where gradients are taken a row has one slot. The backward pass of a packed call is sized as if
    every slot held a whole row, which for rows of 32,768 tokens would come to gigabytes each.
    """
    return _attend(slots, otherwise, query, key, value, spec)


def layout(spec: Spec, slots: int) -> tuple[fused.Mask, jax.Array]:
    """Returns the documents as cuDNN's sequences, and whether those mean the same as the ids."""
    ids, key_ids = spec.queries.segment_ids, spec.keys.segment_ids
    assert ids is not None and key_ids is not None
    around = jnp.pad(ids, [(0, 0), (1, 1)], constant_values=PADDING)
    is_first, is_last = ((ids != x) & (ids != PADDING) for x in (around[:, :-2], around[:, 2:]))
    places = jax.vmap(functools.partial(jnp.flatnonzero, size=slots + 1, fill_value=-1))
    offsets, lasts = (places(x).astype(jnp.int32) for x in (is_first, is_last))
    is_used = offsets >= 0
    lengths = jnp.where(is_used, lasts + 1 - offsets, -1)[:, :slots]

    own = jnp.take_along_axis(ids, offsets, axis=1)
    comes_again = jnp.triu((own[:, :, None] == own[:, None]) & is_used[:, None], 1)
    is_exact = (ids == key_ids).all() & ~is_used[:, slots].any() & ~comes_again.any()
    left, right = spec.window
    mask = fused.Mask(is_causal=right == 0, left=left)
    if slots > 1:
        return mask.replace(lengths=(lengths, lengths), offsets=offsets), is_exact
    # Without offsets a document starts its row. An empty row is given one token.
    lengths = jnp.maximum(lengths[:, 0], 1)
    return mask.replace(lengths=(lengths, lengths)), is_exact & (offsets <= 0).all()


def _either(
    slots: int, otherwise: Attend, query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec
) -> jax.Array:
    mask, is_exact = layout(spec, slots)
    is_real = jnp.asarray(spec.queries.segment_ids != PADDING)[..., None, None]

    def by_cudnn(*operands: Any) -> jax.Array:
        # cuDNN need not write the padding's output, or its gradients.
        query, key, value = (jnp.where(is_real, x, jax.lax.stop_gradient(x)) for x in operands[:3])
        return jnp.where(is_real, fused.attend(query, key, value, mask, spec.scale), 0)

    return jax.lax.cond(is_exact, by_cudnn, otherwise, query, key, value, spec)


def _forward(slots: int, otherwise: Attend, *operands: Any) -> tuple[jax.Array, Callable]:
    *arrays, spec = operands
    return jax.vjp(functools.partial(_either, 1, otherwise, spec=spec), *arrays)


def _backward(slots: int, otherwise: Attend, pull_back: Callable, d_output: jax.Array) -> Any:
    return *pull_back(d_output), None


_attend = jax.custom_vjp(_either, nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)
