"""How the xla back end cuts a call into tiles, and which keys each tile has to visit."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.ops.device import target_device
from flaxmodels.ops.mask import FAR, Spec, Tokens, band_width, extremes, pad_to_multiple

# About how many scores one device forms at a time.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**21, 2**25
# A band up to this wide is one chunk of keys; a wider one is swept like a global layer.
_NARROW_BAND = 1024
# What segments and positions let a tile see is worked out for runs of this many keys.
_GRAIN = 64


class Tiling(NamedTuple):
    """How many rows, key heads and queries make a tile, and how many keys a chunk.

    With `lanes`, a tile has one row and all heads, and a step takes up to that many pairs of a tile
    and a chunk, from any rows. Without, a step takes one pair.
    """

    rows: int
    heads: int
    queries: int
    keys: int
    lanes: int | None = None


def choose_tiling(
    query_shape: tuple[int, ...], key_shape: tuple[int, ...], spec: Spec, devices: int = 1
) -> Tiling:
    """Returns tiles whose scores stay in a CPU's cache, or steps that fill an accelerator.

    Args:
        query_shape: [batch, time, heads, head_dim].
        key_shape: [batch, key_time, kv_heads, head_dim].
        spec: the mask.
        devices: over how many devices the compiler may split these rows and heads.
    """
    batch, length, heads, _ = query_shape
    key_length, key_heads = key_shape[1:3]
    width = band_width(spec)
    band = width if width is not None and width <= _NARROW_BAND else None
    on_cpu = target_device().platform == "cpu"
    if on_cpu:
        # Large tiles multiply faster; small ones skip more between the texts of a packed row.
        keys = 1024
        if spec.keys.segment_ids is not None and key_length <= 2048:
            keys = 512 if spec.window[1] == 0 else 256
        queries = keys // 2 if band is None else 64 if band <= 128 else 128
    elif devices > 1:
        side = 2 ** round(math.log2(_ACCELERATOR_SCORES * devices / (batch * heads)) / 2)
        keys = min(max(side, 256), 2048)
        queries = keys if band is None else max(keys // 4, 128)
    elif band is not None:
        queries = keys = 128 if band <= 256 else 256
    elif spec.keys.segment_ids is not None:
        # Larger tiles would reach well beyond documents of 1,000 tokens.
        queries, keys = 256, 256 if spec.window[1] == 0 else 512
    else:
        queries, keys = (1024, 2048) if spec.window == (None, None) else (512, 512)

    queries = _even_block(length, queries)
    if band is not None:
        keys = min(queries + band, key_length)
    else:
        # A few queries, as in decoding, can take many keys at a time.
        keys = _even_block(key_length, keys * 8 if queries <= 16 else keys)

    if devices > 1:
        # A tile that took only some of the rows or heads would gather them all.
        return Tiling(batch, key_heads, queries, keys)
    if not on_cpu:
        lanes = max(_ACCELERATOR_SCORES // (heads * queries * keys), 1)
        return Tiling(1, key_heads, queries, keys, lanes)
    # With long chunks one head is work enough, and its scores stay in a nearer cache.
    room = 1 if keys > 512 else _CPU_SCORES // (queries * keys * heads // key_heads)
    tile_heads = _largest_divisor(key_heads, room)
    # Rows that share a tile visit each other's keys, so only small tiles take several.
    return Tiling(_largest_divisor(batch, room // tile_heads // 4), tile_heads, queries, keys)


def most_chunks(spec: Spec, tiling: Tiling, key_length: int) -> int:
    """Returns how many chunks of keys a tile can need."""
    width = band_width(spec)
    reach = key_length if width is None else min(tiling.queries + width, key_length)
    return math.ceil(reach / tiling.keys)


def window_ranges(
    spec: Spec, tiling: Tiling, length: int, key_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first key that the window lets each block see, and one past the last."""
    left, right = (FAR if x is None or spec.has_positions else x for x in spec.window)
    first_query = np.arange(0, length, tiling.queries)
    ends = first_query - left, first_query + tiling.queries + right
    start, stop = np.clip(ends, 0, key_length).astype(np.int32)
    return start, stop


def filled_tokens(
    spec: Spec, tiling: Tiling, query_shape: tuple[int, ...], key_shape: tuple[int, ...]
) -> tuple[Tokens, Tokens]:
    """Returns the queries' tokens, padded to whole blocks, and the keys', with every field."""
    queries, keys = spec.queries.filled(*query_shape[:2]), spec.keys.filled(*key_shape[:2])
    return jax.tree.map(lambda x: pad_to_multiple(x, tiling.queries), queries), keys


def key_ranges(
    queries: Tokens, keys: Tokens, spec: Spec, tiling: Tiling
) -> tuple[jax.Array, jax.Array]:
    """Returns the first key that each tile may see, and one past its last: [row groups, blocks].

    `queries` and `keys` come from `filled_tokens`.
    """
    (own_ids, own_positions), (key_ids, key_positions) = map(jax.tree.leaves, (queries, keys))
    batch, key_length = key_ids.shape

    def overlap(of_queries: jax.Array, of_keys: jax.Array, left: int, right: int) -> jax.Array:
        query_low, query_high = extremes(of_queries, own_ids, tiling.queries)
        key_low, key_high = extremes(of_keys, key_ids, _GRAIN)
        return (key_high[:, None] >= query_low[..., None] - left) & (
            key_low[:, None] <= query_high[..., None] + right
        )

    seen = overlap(own_ids, key_ids, 0, 0)
    if spec.has_positions:
        reach = (FAR // 2 if limit is None else limit for limit in spec.window)
        seen &= overlap(own_positions, key_positions, *reach)
    seen = seen.reshape(batch // tiling.rows, tiling.rows, *seen.shape[1:]).any(axis=1)
    runs = jnp.arange(seen.shape[2]) * _GRAIN
    start = jnp.where(seen, runs, key_length).min(axis=2)
    stop = jnp.where(seen, runs + _GRAIN, 0).max(axis=2)
    first, last = window_ranges(spec, tiling, own_ids.shape[1], key_length)
    return jnp.maximum(start, first), jnp.minimum(stop, last)


def _even_block(length: int, largest: int) -> int:
    """Returns the least multiple of 8 at which the fewest blocks cover `length`."""
    blocks = math.ceil(length / largest)
    return length if blocks == 1 else 8 * math.ceil(length / blocks / 8)


def _largest_divisor(number: int, limit: int) -> int:
    return max(part for part in range(1, max(min(limit, number), 1) + 1) if number % part == 0)
