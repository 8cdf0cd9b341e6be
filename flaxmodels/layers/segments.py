"""The texts in a row: their ids, positions and lengths, and a pooled vector for each.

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
    """Returns each token's text, counted from 1 in each row, with 0 for padding.

    With neither a mask nor segment ids, each row is one text, and the result is None.
    """
    real = None if attention_mask is None else (jnp.asarray(attention_mask) != 0).astype(jnp.int32)
    if segment_ids is None:
        return real
    ids = jnp.asarray(segment_ids)
    segments = jnp.cumsum(_starts(ids), axis=1, dtype=jnp.int32) * (ids != PADDING)
    return segments if real is None else segments * real


def count_segments(segment_ids: ArrayLike) -> int:
    """Returns the most texts in any row, on the host. Pooling needs it as `num_segments`."""
    rows = (row[row != PADDING] for row in np.asarray(segment_ids))
    return max(int(np.count_nonzero(np.diff(row))) + 1 for row in rows)


def segment_positions(segment_ids: ArrayLike) -> jax.Array:
    """Returns each token's distance from the start of its text."""
    ids = jnp.asarray(segment_ids)
    index = jnp.arange(ids.shape[1])
    return index - jax.lax.cummax(jnp.where(_starts(ids), index, 0), axis=1)


def segment_lengths(positions: jax.Array, segments: jax.Array) -> jax.Array:
    """Returns for each token, one more than the last position of its text."""

    def row(positions: jax.Array, segments: jax.Array) -> jax.Array:
        return jax.ops.segment_max(positions, segments, len(segments) + 1)[segments] + 1

    return jax.vmap(row)(jnp.broadcast_to(positions, segments.shape), segments)


def pool(
    hidden: jax.Array,
    mode: Literal["cls", "mean", "last", "max"],
    attention_mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
) -> jax.Array:
    """Returns one float32 vector for each text, from its real tokens.

    Args:
        hidden: [batch, time, width].
        mode: the first token, the mean, the last token, or each channel's maximum.
        attention_mask: [batch, time], 0 at padding.
        segment_ids: [batch, time], for rows of several texts.
        num_segments: the most texts in a row. Outside jit it defaults to the fullest row's.

    Returns:
        [batch, width], or with `segment_ids` [batch, num_segments, width]: a row's texts in their
        order, then zeros.
    """
    hidden = jnp.asarray(hidden)
    segments = number_segments(attention_mask, segment_ids)
    if segments is None:
        segments = jnp.ones(hidden.shape[:2], jnp.int32)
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

    pooled = jax.vmap(row)(hidden, segments - 1)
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
    """Returns whether each token is real, and its id differs from that of the last real token."""
    real = ids != PADDING
    last_real = jax.lax.cummax(jnp.where(real, jnp.arange(ids.shape[1]), 0), axis=1)
    last_id = jnp.take_along_axis(ids, last_real, axis=1)
    return real & (ids != jnp.pad(last_id[:, :-1], ((0, 0), (1, 0))))
