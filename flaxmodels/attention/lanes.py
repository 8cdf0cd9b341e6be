"""The xla back end's loop for an accelerator: one list of work, taken in large batches.

The list holds each pair of a tile and a chunk of keys that the tile may see. A tile lies in one
row, so no row visits keys for another's sake. Each step gathers many pairs, one to a lane, and
adds their results to those of their tiles.

The axes are those of `chunk`, with b for lanes. Whatever is given or returned for each query is
padded to whole blocks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.attention import tiling as tiles
from flaxmodels.attention.chunk import Chunk, chunk_rngs
from flaxmodels.attention.softmax import RunningSoftmax
from flaxmodels.attention.tiling import Tiling
from flaxmodels.ops.mask import Spec, pad_to_multiple, visible
from flaxmodels.ops.per_device import repeat


class Pairs(NamedTuple):
    """For each lane, its tile, the number of its chunk in that tile, and that chunk's first key.

    Tiles and keys are counted through all rows. An idle lane's tile and keys lie beyond the last.
    """

    tile: jax.Array
    chunk: jax.Array
    start: jax.Array
    # The last chunk of a row moves back to fit, and then hides this many keys.
    overlap: jax.Array


class WorkList:
    """The pairs of one call, to be taken `lanes` at a time in `steps` steps."""

    def __init__(
        self, tiling: Tiling, query_shape: tuple[int, ...], key_shape: tuple[int, ...], spec: Spec
    ) -> None:
        assert tiling.lanes is not None
        (batch, length), self.key_length = query_shape[:2], key_shape[1]
        self.tiling, self.blocks = tiling, math.ceil(length / tiling.queries)
        self.queries, self.keys = tiles.filled_tokens(spec, tiling, query_shape, key_shape)
        self.has_one_chunk = tiles.most_chunks(spec, tiling, self.key_length) == 1

        def count(starts: Any, stops: Any) -> Any:
            return (-((starts - stops) // tiling.keys)).clip(0).ravel()

        # The window alone bounds the work, and a loop of known length never waits for the host.
        window = tiles.window_ranges(spec, tiling, length, self.key_length)
        starts: Any = np.tile(window[0], batch)
        counts = np.ones_like(starts) if self.has_one_chunk else np.tile(count(*window), batch)
        most = max(int(counts.sum()), 1)
        self.steps: Any = math.ceil(most / tiling.lanes)
        self.lanes = math.ceil(most / self.steps)
        if not self.has_one_chunk and (spec.keys.segment_ids is not None or spec.has_positions):
            starts, stops = tiles.key_ranges(self.queries, self.keys, spec, tiling)
            counts = count(starts, stops)
            if self.steps > 1:
                self.steps = -(-counts.sum() // self.lanes)
        self._starts, self._counts = jnp.ravel(starts), jnp.asarray(counts)
        self._ends = jnp.cumsum(self._counts)

    def pairs(self, step: Any) -> Pairs:
        """Returns the pairs that a step takes."""
        index = step * self.lanes + jnp.arange(self.lanes)
        tile = jnp.sum(self._ends <= index[:, None], axis=1)
        chunk = index - _take(self._ends - self._counts, tile)
        wanted = _take(self._starts, tile) + chunk * self.tiling.keys
        start = jnp.minimum(wanted, self.key_length - self.tiling.keys)
        return Pairs(tile, chunk, tile // self.blocks * self.key_length + start, wanted - start)


class Lanes:
    """One call's operands, and the loop over its work list."""

    def __init__(self, tiling: Tiling, query: jax.Array, key: jax.Array, spec: Spec) -> None:
        self.tiling, self.key, self.spec = tiling, key, spec
        self.work = WorkList(tiling, query.shape, key.shape, spec)
        self.query = self._tiled(pad_to_multiple(query, tiling.queries))

    def forward(self, value: jax.Array) -> Sequence[jax.Array]:
        """Returns the output, and each query's highest score and `inverse_sum`."""

        def results(softmax: RunningSoftmax) -> Sequence[jax.Array]:
            output = (softmax.output * softmax.inverse_sum).astype(self.query.dtype)
            return output, softmax.row_max, softmax.inverse_sum

        def finish(pairs: Pairs, chunk: Chunk, state: Any) -> Any:
            softmax = RunningSoftmax.start(chunk.query.shape)
            parts = results(chunk.added_to(softmax, self._read_keys(value, pairs)))
            return tuple(x.at[pairs.tile].set(part) for x, part in zip(state, parts, strict=True))

        def add(pairs: Pairs, chunk: Chunk, softmax: RunningSoftmax) -> RunningSoftmax:
            # Several lanes may serve one tile, so they first agree on its new maximum.
            maxima = softmax.row_max.at[pairs.tile].max(chunk.scores.max(-1, keepdims=True))
            row_max = _take(maxima, pairs.tile)
            weights = jnp.exp(chunk.scores - row_max)
            rescale = jnp.exp(_take(softmax.row_max, pairs.tile) - row_max)
            # A tile's first lane fades its old sums, and the others aim beyond the last tile.
            beyond = len(maxima) + 1 + jnp.arange(len(row_max))
            once = jnp.where(jnp.diff(pairs.tile, prepend=-1) > 0, pairs.tile, beyond)

            def added(sums: jax.Array, part: jax.Array) -> jax.Array:
                rescaled = sums.at[once].multiply(rescale, unique_indices=True)
                return rescaled.at[pairs.tile].add(part)

            output = added(softmax.output, chunk.mix(self._read_keys(value, pairs), weights))
            return RunningSoftmax(
                output, added(softmax.total, weights.sum(-1, keepdims=True)), maxima
            )

        empty = RunningSoftmax.start(self.query.shape)
        if self.work.has_one_chunk:
            return [self._untiled(x) for x in self._over_steps(finish, results(empty))]
        return [self._untiled(x) for x in results(self._over_steps(add, empty))]

    def backward(self, value: jax.Array, per_query: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Returns the three gradients, from the output's and the statistics that `Chunk` names."""
        per_tile = [self._tiled(x) for x in per_query]

        def add(pairs: Pairs, chunk: Chunk, state: Any) -> Any:
            keys, values = (self._read_keys(x, pairs) for x in (self.key, value))
            own = (_take(x, pairs.tile) for x in per_tile)
            d_query, d_key, d_value = chunk.gradients(keys, values.mT, *own)
            return (
                state[0].at[pairs.tile].add(d_query),
                _add_to_keys(state[1], d_key, pairs),
                _add_to_keys(state[2], d_value, pairs),
            )

        per_key = jnp.zeros(jax.lax.collapse(value, 0, 2).shape, jnp.float32)
        start = jnp.zeros(self.query.shape, jnp.float32), per_key, per_key
        d_query, d_key, d_value = self._over_steps(add, start)
        return self._untiled(d_query), d_key.reshape(value.shape), d_value.reshape(value.shape)

    def _over_steps(self, add: Callable[[Pairs, Chunk, Any], Any], state: Any) -> Any:
        def step(index: Any, state: Any) -> Any:
            pairs = self.work.pairs(index)
            return add(pairs, self._chunk(pairs), state)

        return repeat(self.work.steps, step, state, like=self.query)

    def _chunk(self, pairs: Pairs) -> Chunk:
        size, spec, work = self.tiling, self.spec, self.work
        query, key = _take(self.query, pairs.tile), self._read_keys(self.key, pairs)
        queries = jax.tree.map(
            lambda x: _take(x.reshape(-1, size.queries), pairs.tile), work.queries
        )
        keys = jax.tree.map(lambda x: self._slice_keys(x, pairs), work.keys)
        is_new = jnp.arange(size.keys) >= pairs.overlap[:, None, None]
        if (rngs := spec.dropout_rng) is not None:
            row, block = jnp.divmod(pairs.tile, work.blocks)
            rngs = chunk_rngs(_take(rngs, row).reshape(query.shape[:3]), block, pairs.chunk)
        return Chunk.of(query, key.mT, visible(queries, keys, spec.window) & is_new, spec, rngs)

    def _slice_keys(self, x: jax.Array, pairs: Pairs) -> jax.Array:
        """Returns each lane's chunk of [rows, keys, ...] as [b, s, ...]."""
        flat = jax.lax.collapse(x, 0, 2)
        return jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(flat, i, self.tiling.keys))(
            pairs.start
        )

    def _read_keys(self, x: jax.Array, pairs: Pairs) -> jax.Array:
        return self._slice_keys(x, pairs).swapaxes(1, 2)

    def _tiled(self, x: jax.Array) -> jax.Array:
        """Turns [rows, queries, k, g, h] into [tiles, k, g, t, h]."""
        return jnp.moveaxis(x.reshape(-1, self.tiling.queries, *x.shape[2:]), 1, 3)

    def _untiled(self, x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 3, 1)
        return x.reshape(len(self.key), -1, *x.shape[2:])


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    # What an idle lane reads does not matter, since its results are dropped.
    return x.at[indices].get(mode="clip")


def _add_to_keys(sums: jax.Array, part: jax.Array, pairs: Pairs) -> jax.Array:
    """Adds each lane's part, bkhs, to its chunk of [keys of all rows, k, h]."""
    axes = jax.lax.ScatterDimensionNumbers((1, 2, 3), (), (0,))
    return jax.lax.scatter_add(
        sums, pairs.start[:, None], jnp.moveaxis(part, 3, 1), axes, mode="drop"
    )
