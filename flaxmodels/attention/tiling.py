"""How the xla back end cuts a call into tiles, and which keys each tile has to visit."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from flaxmodels.ops.device import target_device
from flaxmodels.ops.mask import FAR, Spec, Tokens, extremes

# About how many scores one device forms at a time.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**21, 2**25
# A band up to this wide is one chunk of keys; a wider one is swept like a global layer.
_NARROW_BAND = 1024
# What segments and positions let a tile see is worked out for runs of this many keys.
_GRAIN = 64


class Tiling(NamedTuple):
    """How many rows, key heads and queries make a tile, and how many keys a chunk."""

    rows: int
    heads: int
    queries: int
    keys: int


def choose_tiling(query_shape: tuple[int, ...], key_shape: tuple[int, ...], spec: Spec) -> Tiling:
    """Tiles whose scores stay in a CPU's cache, or that are few and fill an accelerator."""
    batch, length, heads, _ = query_shape
    key_length, key_heads = key_shape[1:3]
    width = band_width(spec)
    narrow = width is not None and width <= _NARROW_BAND
    on_cpu = target_device().platform == "cpu"
    mesh = jax.sharding.get_abstract_mesh()
    if on_cpu:
        # Large tiles multiply faster; small ones skip more between the texts of a packed row.
        keys = 1024
        if spec.keys.segment_ids is not None and key_length <= 2048:
            keys = 512 if spec.window[1] == 0 else 256
        queries = keys // 2 if width is None or not narrow else 64 if width <= 128 else 128
    else:
        per_head = _ACCELERATOR_SCORES * max(mesh.size, 1) / (batch * heads)
        side = 2 ** round(math.log2(per_head) / 2)
        keys = min(max(side, 256), 2048)
        queries = max(keys // 4, 128) if narrow else keys

    queries = _even_block(length, queries)
    if width is not None and narrow:
        keys = min(queries + width, key_length)
    else:
        # A few queries, as in decoding, can take many keys at a time.
        keys = _even_block(key_length, keys * 8 if queries <= 16 else keys)

    # Rows and heads may be split over devices, and a tile that took some would gather them all.
    if not on_cpu or (mesh.size > 1 and not mesh.are_all_axes_manual):
        return Tiling(batch, key_heads, queries, keys)
    # With long chunks one head is work enough, and its scores stay in a nearer cache.
    room = 1 if keys > 512 else _CPU_SCORES // (queries * keys * heads // key_heads)
    tile_heads = _largest_divisor(key_heads, room)
    # Rows that share a tile visit each other's keys, so only small tiles take several.
    return Tiling(_largest_divisor(batch, room // tile_heads // 4), tile_heads, queries, keys)


def band_width(spec: Spec) -> int | None:
    """How many keys beside its own a query may see, if the arrays' order bounds that."""
    left, right = spec.window
    return None if spec.has_positions or left is None or right is None else left + right


def key_ranges(
    queries: Tokens, keys: Tokens, spec: Spec, tiling: Tiling
) -> tuple[jax.Array, jax.Array]:
    """The first key that each tile may see, and one past its last, as [row groups, blocks].

    `queries` and `keys` are `filled`, and the queries padded to whole blocks.
    """
    (own_ids, own_positions), (key_ids, key_positions) = map(jax.tree.leaves, (queries, keys))
    batch, key_length = key_ids.shape
    left, right = spec.window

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
    stop = jnp.minimum(jnp.where(seen, runs + _GRAIN, 0).max(axis=2), key_length)

    first_query = jnp.arange(seen.shape[1]) * tiling.queries
    if left is not None and not spec.has_positions:
        start = jnp.maximum(start, first_query - left)
    if right is not None and not spec.has_positions:
        stop = jnp.minimum(stop, first_query + tiling.queries + right)
    return start, stop


def _even_block(length: int, largest: int) -> int:
    """The size, a multiple of 8, at which the fewest blocks cover `length` with least to spare."""
    blocks = math.ceil(length / largest)
    return length if blocks == 1 else 8 * math.ceil(length / blocks / 8)


def _largest_divisor(number: int, limit: int) -> int:
    return max(part for part in range(1, max(min(limit, number), 1) + 1) if number % part == 0)
