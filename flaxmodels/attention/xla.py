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

from flaxmodels.attention.softmax import HIDDEN, RunningSoftmax
from flaxmodels.attention.tiling import Tiling, band_width, choose_tiling, key_ranges
from flaxmodels.ops.mask import RESIDUALS, Spec, pad_to_multiple, visible
from flaxmodels.ops.matmul import matmul


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, tiling: Tiling | None = None
) -> jax.Array:
    tiling = tiling or choose_tiling(query.shape, key.shape, spec)
    batch, length, _, head_dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, head_dim)
    return _attend(tiling, grouped, key, value, spec).reshape(query.shape)


class _Chunk(NamedTuple):
    """A tile's float32 scores, bkgts, for the keys from index `start`."""

    start: jax.Array
    scores: jax.Array
    # The derivative of the scores by the product of query and key.
    slope: jax.Array | float
    # What dropout multiplies the probabilities by.
    kept: jax.Array | float


class _Call:
    """One call's operands, and the loop over its tiles."""

    def __init__(self, tiling: Tiling, query: jax.Array, key: jax.Array, spec: Spec) -> None:
        self.tiling, self.key, self.spec = tiling, key, spec
        self.key_columns = _as_columns(key)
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

    def write(self, x: jax.Array, part: jax.Array) -> jax.Array:
        part = jnp.moveaxis(part, -2, 1).astype(x.dtype)
        return jax.lax.dynamic_update_slice(x, part, self._corner(x, None))

    def read_columns(self, x: jax.Array, chunk_start: jax.Array) -> jax.Array:
        shape = self.size.rows, self.size.heads, x.shape[2], self.size.keys
        return jax.lax.dynamic_slice(x, _indices(self.row, self.head, 0, chunk_start), shape)

    def add_to_columns(self, x: jax.Array, part: jax.Array, chunk_start: jax.Array) -> jax.Array:
        corner = _indices(self.row, self.head, 0, chunk_start)
        return jax.lax.dynamic_update_slice(x, self.read_columns(x, chunk_start) + part, corner)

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
        key = self.read_columns(call.key_columns, start)
        queries = jax.tree.map(self._slice, call.queries)
        keys = jax.tree.map(lambda x: self._slice(x, start), call.keys)
        mask = visible(queries, keys, spec.window) & (start + jnp.arange(self.size.keys) >= wanted)

        scores = call.einsum("bkgth,bkhs->bkgts", self.query, key) * spec.scale
        slope: jax.Array | float = 1.0
        kept: jax.Array | float = 1.0
        if spec.soft_cap is not None:
            capped = jnp.tanh(scores / spec.soft_cap)
            scores, slope = spec.soft_cap * capped, 1 - capped * capped
        if spec.dropout_rng is not None:
            rng = jax.random.fold_in(jax.random.fold_in(spec.dropout_rng, self.index), index)
            share = 1 - spec.dropout_rate
            kept = jax.random.bernoulli(rng, share, scores.shape) / jnp.float32(share)
        scores = jnp.where(mask[:, None, None], scores, HIDDEN)
        return _Chunk(start, scores, slope * spec.scale, kept)

    def _slice(self, x: jax.Array, chunk_start: jax.Array | None = None) -> jax.Array:
        length = self.size.queries if chunk_start is None else self.size.keys
        shape = (self.size.rows, length, self.size.heads, *x.shape[3:])[: x.ndim]
        return jax.lax.dynamic_slice(x, self._corner(x, chunk_start), shape)

    def _corner(self, x: jax.Array, chunk_start: jax.Array | None) -> list[jax.Array]:
        start = self.first_query if chunk_start is None else chunk_start
        return _indices(self.row, start, self.head, 0, 0)[: x.ndim]


def _indices(*indices: Any) -> list[jax.Array]:
    # Unsigned indices spare every slice the check for negative ones.
    return [jnp.uint32(index) for index in indices]


def _as_columns(x: jax.Array) -> jax.Array:
    """bskh as bkhs. Done once, this spares every chunk a transposition, which is slow on a CPU."""
    return jnp.moveaxis(x, 1, 3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tiling: Tiling, *operands: Any) -> jax.Array:
    return _forward(tiling, *operands)[0]


def _forward(
    tiling: Tiling, query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec
) -> tuple[jax.Array, Any]:
    call = _Call(tiling, query, key, spec)

    def attend_tile(tile: _Tile, results: Any) -> Any:
        def add_chunk(chunk: _Chunk, softmax: RunningSoftmax) -> RunningSoftmax:
            values = tile.read(value, chunk.start)
            mix = functools.partial(call.einsum, "bkgts,bksh->bkgth")
            return softmax.add(chunk.scores, lambda weights: mix(weights * chunk.kept, values))

        softmax = tile.over_chunks(add_chunk, RunningSoftmax.start(tile.query.shape))
        parts = softmax.mixed * softmax.share, softmax.peak, softmax.share
        return tuple(map(tile.write, results, parts))

    per_query = jnp.zeros((*call.query.shape[:-1], 1), jnp.float32)
    results = call.over_tiles(attend_tile, (jnp.zeros_like(call.query), per_query, per_query))
    output, peak, share = (checkpoint_name(x[:, : query.shape[1]], RESIDUALS) for x in results)
    return output, ((query, key, value, spec), output, peak, share)


def _backward(tiling: Tiling, residuals: Any, d_output: jax.Array) -> Any:
    operands, output, peak, share = residuals
    query, key, value, spec = operands
    call, value_columns = _Call(tiling, query, key, spec), _as_columns(value)
    # Softmax subtracts from each probability's gradient their mean, which is output · d_output.
    mean = jnp.sum(output.astype(jnp.float32) * d_output, axis=-1, keepdims=True)
    per_query = [call.padded(x) for x in (d_output, peak, share, mean)]

    def differentiate_tile(tile: _Tile, gradients: Any) -> Any:
        d_output, peak, share, mean = map(tile.read, per_query)

        def add_chunk(chunk: _Chunk, state: Any) -> Any:
            d_query, d_key, d_value = state
            keys, values = (
                tile.read(key, chunk.start),
                tile.read_columns(value_columns, chunk.start),
            )
            weights = jnp.exp(chunk.scores - peak) * share
            d_weights = call.einsum("bkgth,bkhs->bkgts", d_output, values) * chunk.kept
            d_product = weights * (d_weights - mean) * chunk.slope
            d_keys = call.einsum("bkgth,bkgts->bkhs", tile.query, d_product)
            d_values = call.einsum("bkgth,bkgts->bkhs", d_output, weights * chunk.kept)
            return (
                d_query + call.einsum("bkgts,bksh->bkgth", d_product, keys),
                tile.add_to_columns(d_key, d_keys, chunk.start),
                tile.add_to_columns(d_value, d_values, chunk.start),
            )

        start = jnp.zeros(tile.query.shape, jnp.float32), *gradients[1:]
        d_query, d_key, d_value = tile.over_chunks(add_chunk, start)
        return tile.write(gradients[0], d_query), d_key, d_value

    per_key = jnp.zeros_like(value_columns, jnp.float32)
    start = jnp.zeros_like(call.query), per_key, per_key
    d_query, *d_columns = call.over_tiles(differentiate_tile, start)
    d_key, d_value = (jnp.moveaxis(x, 3, 1).astype(key.dtype) for x in d_columns)
    return d_query[:, : query.shape[1]], d_key, d_value, None


_attend.defvjp(_forward, _backward)
