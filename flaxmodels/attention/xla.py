"""Flash attention in plain XLA: tiles of scores, each formed only where the mask reaches.

A tile is a block of queries of some rows and key heads. It sweeps the keys that it may see in
chunks, with a running softmax; a narrow band is one chunk. The backward pass forms the scores
again, so nothing outlives a tile but the output and two numbers for each query.

Axes: b rows, t queries, s keys, k key heads, g query heads to a key head, h head size.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from flaxmodels.attention.spec import RESIDUALS, Spec, pad_to_multiple, visible
from flaxmodels.attention.tiling import Tiling, band_width, choose_tiling, key_ranges
from flaxmodels.matmul import matmul

# A hidden key's score lies so far below where the running peak starts that its weight is 0, even
# for a query that sees no key at all.
_HIDDEN, _LOWEST_PEAK = -2e30, -1e30


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, tiling: Tiling | None = None
) -> jax.Array:
    tiling = tiling or choose_tiling(query.shape, key.shape, spec)
    batch, length, _, head_dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, head_dim)
    return _attend(tiling, grouped, key, value, spec).reshape(query.shape)


class _Chunk(NamedTuple):
    """Some keys of a tile, from index `start`. All but `key` and `value` are float32 bkgts."""

    start: jax.Array
    key: jax.Array
    value: jax.Array
    scores: jax.Array
    # The derivative of the scores by the product of query and key.
    slope: jax.Array | float
    # What dropout multiplies the probabilities by.
    kept: jax.Array | float


class _Call:
    """One call's operands, and the loop over its tiles."""

    def __init__(
        self, tiling: Tiling, query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec
    ) -> None:
        self.tiling, self.key, self.value, self.spec = tiling, key, value, spec
        self.query = self.padded(query)
        self.queries = jax.tree.map(self.padded, spec.queries.filled(*query.shape[:2]))
        self.keys = spec.keys.filled(*key.shape[:2])
        self.starts, self.stops = key_ranges(self.queries, self.keys, spec, tiling)

    def padded(self, per_query: jax.Array) -> jax.Array:
        return pad_to_multiple(per_query, self.tiling.queries)

    def over_tiles(self, step: Callable[["_Tile", Any], Any], state: Any) -> Any:
        row_groups, blocks = self.starts.shape
        grid = row_groups, self.key.shape[2] // self.tiling.heads, blocks

        def visit(index: Any, state: Any) -> Any:
            # A literal 0 tells the compiler that an axis is whole, so that it can stay sharded.
            place = (
                index // math.prod(grid[axis + 1 :]) % size if size > 1 else 0
                for axis, size in enumerate(grid)
            )
            return step(_Tile(self, index, *place), state)

        tiles = math.prod(grid)
        return visit(0, state) if tiles == 1 else jax.lax.fori_loop(0, tiles, visit, state)

    def einsum(self, subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
        return matmul(
            functools.partial(jnp.einsum, subscripts), x, y, self.query.dtype, jnp.float32
        )


class _Tile:
    """Reads and writes one tile's part of arrays [b, t or s, k, ...], and sweeps its keys."""

    def __init__(self, call: _Call, index: Any, rows: Any, heads: Any, block: Any) -> None:
        self.call, self.index, self.size = call, index, call.tiling
        self.row, self.head = rows * self.size.rows, heads * self.size.heads
        self.first_query = block * self.size.queries
        self.first_key, self.key_stop = call.starts[rows, block], call.stops[rows, block]
        self.query = self.read(call.query)

    def read(self, x: jax.Array, chunk_start: jax.Array | None = None) -> jax.Array:
        """The tile's queries as [b, k, ..., t, h], or a chunk's keys as [b, k, s, h]."""
        return jnp.moveaxis(self._slice(x, chunk_start), 1, -2)

    def write(self, x: jax.Array, part: jax.Array, chunk_start: Any = None) -> jax.Array:
        part = jnp.moveaxis(part, -2, 1).astype(x.dtype)
        return jax.lax.dynamic_update_slice(x, part, self._corner(x, chunk_start))

    def over_chunks(self, step: Callable[[_Chunk, Any], Any], state: Any) -> Any:
        width, key_length = band_width(self.call.spec), self.call.key.shape[1]
        reach = key_length if width is None else min(self.size.queries + width, key_length)
        if self.size.keys >= reach:
            return step(self._chunk(0), state)
        chunks = -((self.first_key - self.key_stop) // self.size.keys)
        return jax.lax.fori_loop(0, chunks, lambda i, state: step(self._chunk(i), state), state)

    def _chunk(self, index: Any) -> _Chunk:
        call, spec = self.call, self.call.spec
        wanted = self.first_key + index * self.size.keys
        # The last chunk moves back to fit, and then hides the keys that it would see twice.
        room = call.key.shape[1] - self.size.keys
        start = jnp.minimum(wanted, room) if room else jnp.zeros((), int)
        key, value = self.read(call.key, start), self.read(call.value, start)
        queries = jax.tree.map(self._slice, call.queries)
        keys = jax.tree.map(lambda x: self._slice(x, start), call.keys)
        mask = visible(queries, keys, spec.window) & (start + jnp.arange(self.size.keys) >= wanted)

        scores = call.einsum("bkgth,bksh->bkgts", self.query, key) * spec.scale
        slope = kept = 1.0
        if spec.soft_cap is not None:
            capped = jnp.tanh(scores / spec.soft_cap)
            scores, slope = spec.soft_cap * capped, 1 - capped * capped
        if spec.dropout_rng is not None:
            rng = jax.random.fold_in(jax.random.fold_in(spec.dropout_rng, self.index), index)
            share = 1 - spec.dropout_rate
            kept = jax.random.bernoulli(rng, share, scores.shape) / jnp.float32(share)
        scores = jnp.where(mask[:, None, None], scores, _HIDDEN)
        return _Chunk(start, key, value, scores, slope * spec.scale, kept)

    def _slice(self, x: jax.Array, chunk_start: jax.Array | None = None) -> jax.Array:
        length = self.size.queries if chunk_start is None else self.size.keys
        shape = (self.size.rows, length, self.size.heads, *x.shape[3:])[: x.ndim]
        return jax.lax.dynamic_slice(x, self._corner(x, chunk_start), shape)

    def _corner(self, x: jax.Array, chunk_start: jax.Array | None) -> list[jax.Array]:
        start = self.first_query if chunk_start is None else chunk_start
        # Unsigned indices spare every slice the check for negative ones.
        return [jnp.uint32(i) for i in (self.row, start, self.head, 0, 0)[: x.ndim]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tiling: Tiling, *operands: Any) -> jax.Array:
    return _forward(tiling, *operands)[0]


def _forward(
    tiling: Tiling, query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec
) -> tuple[jax.Array, Any]:
    call = _Call(tiling, query, key, value, spec)

    def add_chunk(chunk: _Chunk, state: Any) -> Any:
        mixed, total, old_peak = state
        peak = jnp.maximum(old_peak, chunk.scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(chunk.scores - peak), jnp.exp(old_peak - peak)
        mixed = mixed * fade + call.einsum("bkgts,bksh->bkgth", weights * chunk.kept, chunk.value)
        return mixed, total * fade + weights.sum(-1, keepdims=True), peak

    def attend_tile(tile: _Tile, results: Any) -> Any:
        mixed = jnp.zeros(tile.query.shape, jnp.float32)
        total = mixed[..., :1]
        mixed, total, peak = tile.over_chunks(add_chunk, (mixed, total, total + _LOWEST_PEAK))
        # The peak's own weight is 1, so only a query that sees nothing has a smaller total.
        share = 1 / jnp.maximum(total, 0.5)
        return tuple(map(tile.write, results, (mixed * share, peak, share)))

    per_query = jnp.zeros((*call.query.shape[:-1], 1), jnp.float32)
    results = call.over_tiles(attend_tile, (jnp.zeros_like(call.query), per_query, per_query))
    output, peak, share = (checkpoint_name(x[:, : query.shape[1]], RESIDUALS) for x in results)
    return output, ((query, key, value, spec), output, peak, share)


def _backward(tiling: Tiling, residuals: Any, d_output: jax.Array) -> Any:
    operands, output, peak, share = residuals
    query, key, value, _ = operands
    call = _Call(tiling, *operands)
    # Softmax subtracts from each probability's gradient their mean, which is output · d_output.
    mean = jnp.sum(output.astype(jnp.float32) * d_output, axis=-1, keepdims=True)
    per_query = [call.padded(x) for x in (d_output, peak, share, mean)]

    def differentiate_tile(tile: _Tile, gradients: Any) -> Any:
        d_output, peak, share, mean = map(tile.read, per_query)

        def add_chunk(chunk: _Chunk, state: Any) -> Any:
            d_query, *totals = state
            weights = jnp.exp(chunk.scores - peak) * share
            d_weights = call.einsum("bkgth,bksh->bkgts", d_output, chunk.value) * chunk.kept
            d_product = weights * (d_weights - mean) * chunk.slope
            d_query += call.einsum("bkgts,bksh->bkgth", d_product, chunk.key)
            d_key = call.einsum("bkgts,bkgth->bksh", d_product, tile.query)
            d_value = call.einsum("bkgts,bkgth->bksh", weights * chunk.kept, d_output)
            return d_query, *(
                tile.write(total, tile.read(total, chunk.start) + part, chunk.start)
                for total, part in zip(totals, (d_key, d_value), strict=True)
            )

        start = jnp.zeros(tile.query.shape, jnp.float32), *gradients[1:]
        d_query, d_key, d_value = tile.over_chunks(add_chunk, start)
        return tile.write(gradients[0], d_query), d_key, d_value

    per_key = jnp.zeros_like(key, jnp.float32)
    start = jnp.zeros_like(call.query), per_key, per_key
    d_query, d_key, d_value = call.over_tiles(differentiate_tile, start)
    return d_query[:, : query.shape[1]], d_key.astype(key.dtype), d_value.astype(value.dtype), None


_attend.defvjp(_forward, _backward)
