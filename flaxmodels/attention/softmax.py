"""A softmax that meets its keys a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# A hidden key's score lies so far below where the running maximum starts that its weight is 0, even
# for a query that sees no key at all.
HIDDEN, _LOWEST_MAX = -2e30, -1e30


class RunningSoftmax(NamedTuple):
    """Holds each query's weighted sum of values and sum of weights, relative to `row_max`."""

    output: jax.Array
    total: jax.Array
    row_max: jax.Array

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> "RunningSoftmax":
        """Returns the state of queries of `shape` [..., head_dim] that have seen no key."""
        total = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(jnp.zeros(shape, jnp.float32), total, total + _LOWEST_MAX)

    def add(self, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "RunningSoftmax":
        """Takes in `scores` [..., keys]. `mix` multiplies their weights by the keys' values."""
        row_max = jnp.maximum(self.row_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - row_max), jnp.exp(self.row_max - row_max)
        output = self.output * rescale + mix(weights)
        return RunningSoftmax(
            output, self.total * rescale + weights.sum(-1, keepdims=True), row_max
        )

    @property
    def inverse_sum(self) -> jax.Array:
        """Returns the factor that turns a weight into a probability."""
        # The highest score's weight is 1, so only a query that sees nothing has a smaller total.
        return 1 / jnp.maximum(self.total, 0.5)
