"""Which blocks of columns each strip of rows has to visit, given the window and the segments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from flaxmodels.ops.hopper.pipeline import STRIP
from flaxmodels.ops.mask import Window, extremes


class Span(NamedTuple):
    """Blocks [start, stop) hold all that a strip sees. Blocks [plain_start, plain_stop) lie
    wholly in the strip's one segment, so they need no comparison of segment ids."""

    start: jax.Array
    stop: jax.Array
    plain_start: jax.Array
    plain_stop: jax.Array


def spans(row_ids: jax.Array, column_ids: jax.Array, window: Window, block: int) -> jax.Array:
    """Returns the fields of `Span` as int32 [batch, strips, 4], from segment ids [batch, time]."""
    row_low, row_high, row_plain = (x[:, :, None] for x in _id_ranges(row_ids, STRIP))
    low, high, plain = (x[:, None, :] for x in _id_ranges(column_ids, block))
    blocks = low.shape[-1]
    index = jnp.arange(blocks)
    first_row = STRIP * jnp.arange(row_low.shape[1])[:, None]

    seen = (row_low <= high) & (low <= row_high)
    left, right = window
    if left is not None:
        seen &= (index + 1) * block > first_row - left
    if right is not None:
        seen &= index * block < first_row + STRIP + right
    plain = seen & row_plain & plain

    def first(holds: jax.Array) -> jax.Array:
        return jnp.where(holds, index, blocks).min(-1)

    plain_start = first(plain)
    plain_stop = first(~plain & (index > plain_start[..., None]))
    stop = jnp.where(seen, index + 1, 0).max(-1)
    return jnp.stack(Span(first(seen), stop, plain_start, plain_stop), -1).astype(jnp.int32)


def _id_ranges(ids: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the lowest and highest real id of each run of `size`, and whether all are equal."""
    low, high = extremes(ids, ids, size)
    return low, high, (ids.reshape(len(ids), -1, size) == low[..., None]).all(-1)
