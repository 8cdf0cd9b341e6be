"""The texts in a row: their numbers, positions and lengths, and a pooled vector for each.

In `segment_ids` [batch, time], 0 is padding and a text is a run of one other id, which padding may
interrupt. A row without `segment_ids` is one text.
"""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from flaxmodels.attention import PADDING
from flaxmodels.errors import UserError


def number_segments(
    attention_mask: ArrayLike | None, segment_ids: ArrayLike | None
) -> jax.Array | None:
    """Each token's text, counted from 1 in each row, or 0 for padding; None if all is one text."""
    real = None if attention_mask is None else (jnp.asarray(attention_mask) != 0).astype(jnp.int32)
    if segment_ids is None:
        return real
    ids = jnp.asarray(segment_ids)
    numbers = jnp.cumsum(_starts(ids), axis=1, dtype=jnp.int32) * (ids != PADDING)
    return numbers if real is None else numbers * real


def count_segments(segment_ids: ArrayLike) -> int:
    """The most texts in any row, on the host: the `num_segments` that pooling needs."""
    rows = (row[row != PADDING] for row in np.asarray(segment_ids))
    return max(int(np.count_nonzero(np.diff(row))) + 1 for row in rows)


def segment_positions(segment_ids: ArrayLike) -> jax.Array:
    """Each token's distance from the start of its text."""
    ids = jnp.asarray(segment_ids)
    index = jnp.arange(ids.shape[1])
    return index - jax.lax.cummax(jnp.where(_starts(ids), index, 0), axis=1)


def segment_lengths(positions: jax.Array, numbers: jax.Array) -> jax.Array:
    """For each token, one more than the last position of its text."""

    def row(positions: jax.Array, numbers: jax.Array) -> jax.Array:
        return jax.ops.segment_max(positions, numbers, len(numbers) + 1)[numbers] + 1

    return jax.vmap(row)(jnp.broadcast_to(positions, numbers.shape), numbers)


def pool(
    hidden: jax.Array,
    mode: Literal["cls", "mean", "last", "max"],
    attention_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
) -> jax.Array:
    """One float32 vector for each text in `hidden` [batch, time, width], from its real tokens.

    Returns:
        [batch, width], or with `segment_ids` [batch, num_segments, width]: a row's texts in their
        order, then zeros. `num_segments` is static; outside jit it defaults to the fullest row's.
    """
    hidden = jnp.asarray(hidden)
    numbers = number_segments(attention_mask, segment_ids)
    if numbers is None:
        numbers = jnp.ones(hidden.shape[:2], jnp.int32)
    slots = 1 if segment_ids is None else _slots(segment_ids, num_segments)
    index = jnp.arange(hidden.shape[1])

    def row(hidden: jax.Array, slot: jax.Array) -> jax.Array:
        # Padding has slot -1, which the segment sums drop.
        sizes = jax.ops.segment_sum(jnp.ones_like(slot), slot, slots)[:, None]
        match mode:
            case "cls":
                pooled = hidden[jax.ops.segment_min(index, slot, slots)]
            case "last":
                pooled = hidden[jax.ops.segment_max(index, slot, slots)]
            case "max":
                pooled = jax.ops.segment_max(hidden, slot, slots)
            case "mean":
                # A matmul sums in a fixed order, which a scatter on a GPU does not.
                members = (jnp.arange(slots)[:, None] == slot).astype(jnp.float32)
                sums = jnp.dot(members, hidden.astype(jnp.float32), precision="highest")
                pooled = sums / jnp.maximum(sizes, 1)
            case _:
                raise UserError(f"Pooling is cls, mean, last or max, not {mode!r}.")
        return jnp.where(sizes > 0, pooled.astype(jnp.float32), 0)

    pooled = jax.vmap(row)(hidden, numbers - 1)
    return pooled[:, 0] if segment_ids is None else pooled


def _slots(segment_ids: ArrayLike, num_segments: int | None) -> int:
    if isinstance(segment_ids, jax.core.Tracer):
        if num_segments is None:
            raise UserError(
                "Pooling segment_ids under jit needs num_segments, the most texts in a row."
            )
        return num_segments
    needed = count_segments(segment_ids)
    if num_segments is not None and num_segments < needed:
        raise UserError(f"num_segments is {num_segments}, but a row holds {needed} texts.")
    return num_segments or needed


def _starts(ids: jax.Array) -> jax.Array:
    """Whether each token is real, and its id differs from that of the last real token."""
    real = ids != PADDING
    last_real = jax.lax.cummax(jnp.where(real, jnp.arange(ids.shape[1]), 0), axis=1)
    last_id = jnp.take_along_axis(ids, last_real, axis=1)
    return real & (ids != jnp.pad(last_id[:, :-1], ((0, 0), (1, 0))))
