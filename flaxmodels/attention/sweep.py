"""The xla back end's loops for a CPU: one tile at a time, which sweeps its keys chunk by chunk.

They also serve a mesh whose axes have unknown roles, where a tile spans all rows and heads.
The axes are those of `chunk`. What is given or returned for each query is padded to whole blocks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flaxmodels.attention.chunk import Chunk, chunk_rngs
from flaxmodels.attention.softmax import RunningSoftmax
from flaxmodels.attention.tiling import Tiling, filled_tokens, key_ranges, most_chunks
from flaxmodels.ops.mask import Spec, pad_to_multiple, visible
from flaxmodels.ops.per_device import repeat


class Sweep:
    """One call's operands, and the loop over its tiles."""

    def __init__(self, tiling: Tiling, query: jax.Array, key: jax.Array, spec: Spec) -> None:
        self.tiling, self.key, self.spec = tiling, key, spec
        self.key_columns = _as_columns(key)
        self.queries, self.keys = filled_tokens(spec, tiling, query.shape, key.shape)
        self.query = pad_to_multiple(query, tiling.queries)
        self.starts, self.stops = key_ranges(self.queries, self.keys, spec, tiling)

    def forward(self, value: jax.Array) -> Sequence[jax.Array]:
        """Returns the output, and each query's highest score and `inverse_sum`."""

        def attend_tile(tile: _Tile, results: Any) -> Any:
            def add_chunk(chunk: Chunk, start: jax.Array, softmax: RunningSoftmax) -> Any:
                return chunk.added_to(softmax, tile.read(value, start))

            softmax = tile.over_chunks(add_chunk, RunningSoftmax.start(tile.query.shape))
            parts = softmax.output * softmax.inverse_sum, softmax.row_max, softmax.inverse_sum
            return tuple(map(tile.write, results, parts))

        per_query = jnp.zeros((*self.query.shape[:-1], 1), jnp.float32)
        return self._over_tiles(attend_tile, (jnp.zeros_like(self.query), per_query, per_query))

    def backward(self, value: jax.Array, per_query: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Returns the three gradients, from the output's and the statistics that `Chunk` names."""
        value_columns = _as_columns(value)

        def differentiate_tile(tile: _Tile, gradients: Any) -> Any:
            own = [tile.read(x) for x in per_query]

            def add_chunk(chunk: Chunk, start: jax.Array, state: Any) -> Any:
                keys, values = tile.read(self.key, start), tile.read_columns(value_columns, start)
                d_query, d_key, d_value = chunk.gradients(keys, values, *own)
                return (
                    state[0] + d_query,
                    tile.add_to_columns(state[1], d_key, start),
                    tile.add_to_columns(state[2], d_value, start),
                )

            start = jnp.zeros(tile.query.shape, jnp.float32), *gradients[1:]
            d_query, d_key, d_value = tile.over_chunks(add_chunk, start)
            return tile.write(gradients[0], d_query), d_key, d_value

        per_key = jnp.zeros_like(value_columns, jnp.float32)
        start = jnp.zeros_like(self.query), per_key, per_key
        d_query, *d_columns = self._over_tiles(differentiate_tile, start)
        return d_query, *(jnp.moveaxis(x, 3, 1) for x in d_columns)

    def _over_tiles(self, step: Callable[["_Tile", Any], Any], state: Any) -> Any:
        row_groups, blocks = self.starts.shape
        grid = row_groups, self.key.shape[2] // self.tiling.heads, blocks

        def visit(index: Any, state: Any) -> Any:
            # A literal 0 tells the compiler that an axis is whole, so that it can stay sharded.
            place = (
                index // math.prod(grid[axis + 1 :]) % size if size > 1 else 0
                for axis, size in enumerate(grid)
            )
            return step(_Tile(self, *place), state)

        return repeat(math.prod(grid), visit, state, like=self.query)


class _Tile:
    """Reads and writes one tile's part of arrays [b, t or s, k, ...], and sweeps its keys."""

    def __init__(self, call: Sweep, rows: Any, heads: Any, block: Any) -> None:
        self.call, self.block, self.size = call, block, call.tiling
        self.row, self.head = rows * self.size.rows, heads * self.size.heads
        self.first_query = block * self.size.queries
        self.first_key, self.key_stop = call.starts[rows, block], call.stops[rows, block]
        self.query = self.read(call.query)

    def read(self, x: jax.Array, chunk_start: jax.Array | None = None) -> jax.Array:
        """Returns the tile's queries as [b, k, ..., t, h], or a chunk's keys as [b, k, s, h]."""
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

    def over_chunks(self, step: Callable[[Chunk, jax.Array, Any], Any], state: Any) -> Any:
        """Folds `step` over the chunks. It gets each with the index of its first key."""
        chunks: Any = 1
        if most_chunks(self.call.spec, self.size, self.call.key.shape[1]) > 1:
            chunks = -((self.first_key - self.key_stop) // self.size.keys)
        return repeat(chunks, lambda i, state: step(*self._chunk(i), state), state, self.query)

    def _chunk(self, index: Any) -> tuple[Chunk, jax.Array]:
        call, spec = self.call, self.call.spec
        wanted = self.first_key + index * self.size.keys
        # The last chunk moves back to fit, and then hides the keys that it would see twice.
        room = call.key.shape[1] - self.size.keys
        start = jnp.minimum(wanted, room) if room else jnp.zeros((), int)
        key = self.read_columns(call.key_columns, start)
        queries = jax.tree.map(self._slice, call.queries)
        keys = jax.tree.map(lambda x: self._slice(x, start), call.keys)
        mask = visible(queries, keys, spec.window) & (start + jnp.arange(self.size.keys) >= wanted)
        if (rngs := spec.dropout_rng) is not None:
            rngs = rngs.reshape(len(rngs), call.key.shape[2], -1)
            corner = _indices(self.row, self.head, 0)
            own = jax.lax.dynamic_slice(rngs, corner, self.query.shape[:3])
            rngs = chunk_rngs(own, self.block, index)
        return Chunk.of(self.query, key, mask, spec, rngs), start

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
    """Turns bskh into bkhs. Done once, this spares every chunk a slow transposition."""
    return jnp.moveaxis(x, 1, 3)
