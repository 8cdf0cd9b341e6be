"""Flash attention's arithmetic for one tile of queries and one chunk of keys.

Axes: b rows, t queries, s keys, k key heads, g query heads to a key head, h head size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flaxmodels.attention.softmax import HIDDEN, RunningSoftmax
from flaxmodels.ops.mask import Spec
from flaxmodels.ops.matmul import matmul


class Chunk(NamedTuple):
    """A tile's queries, bkgth, and their float32 scores, bkgts, for one chunk of keys."""

    query: jax.Array
    scores: jax.Array
    # The derivative of the scores by the product of query and key.
    slope: jax.Array | float
    # What dropout multiplies the probabilities by.
    kept: jax.Array | float

    @classmethod
    def of(
        cls, query: jax.Array, key: jax.Array, mask: jax.Array, spec: Spec, rngs: jax.Array | None
    ) -> "Chunk":
        """Scores the keys bkhs under the mask bts. `rngs` are the chunk's dropout keys, bkg."""
        scores = _einsum(query.dtype, "bkgth,bkhs->bkgts", query, key) * spec.scale
        slope: jax.Array | float = 1.0
        kept: jax.Array | float = 1.0
        if spec.soft_cap is not None:
            capped = jnp.tanh(scores / spec.soft_cap)
            scores, slope = spec.soft_cap * capped, 1 - capped * capped
        if rngs is not None:
            keep_rate = 1 - spec.dropout_rate
            draw = functools.partial(jax.random.bernoulli, p=keep_rate, shape=scores.shape[3:])
            kept = _for_each_head(draw)(rngs) / jnp.float32(keep_rate)
        return cls(query, jnp.where(mask[:, None, None], scores, HIDDEN), slope * spec.scale, kept)

    def mix(self, value: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns the sum of the values bksh under those `weights` that dropout keeps."""
        return _einsum(self.query.dtype, "bkgts,bksh->bkgth", weights * self.kept, value)

    def added_to(self, softmax: RunningSoftmax, value: jax.Array) -> RunningSoftmax:
        """Returns `softmax` after it has met this chunk, whose values are bksh."""
        return softmax.add(self.scores, functools.partial(self.mix, value))

    def gradients(
        self, key: jax.Array, value: jax.Array, d_output: jax.Array, *statistics: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the chunk's terms in the gradients of the queries, the keys and the values.

        `key` is bksh. `value`, and the gradients of keys and values, are bkhs. The `statistics` are
        each query's highest score, its softmax's `inverse_sum`, and its output times `d_output`.
        """
        row_max, inverse_sum, mean = statistics
        einsum = functools.partial(_einsum, self.query.dtype)
        weights = jnp.exp(self.scores - row_max) * inverse_sum
        d_weights = einsum("bkgth,bkhs->bkgts", d_output, value) * self.kept
        d_product = weights * (d_weights - mean) * self.slope
        return (
            einsum("bkgts,bksh->bkgth", d_product, key),
            einsum("bkgth,bkgts->bkhs", self.query, d_product),
            einsum("bkgth,bkgts->bkhs", d_output, weights * self.kept),
        )


def chunk_rngs(rngs: jax.Array, block: Any, chunk: Any) -> jax.Array:
    """Returns the dropout keys bkg of one chunk of one block, which may differ from row to row."""
    for index in (block, chunk):
        index = jnp.broadcast_to(jnp.reshape(index, (-1, 1, 1)), rngs.shape)
        rngs = _for_each_head(jax.random.fold_in)(rngs, index)
    return rngs


def _for_each_head(function: Any) -> Any:
    return jax.vmap(jax.vmap(jax.vmap(function)))


def _einsum(dtype: Any, subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
    return matmul(functools.partial(jnp.einsum, subscripts), x, y, dtype, jnp.float32)
