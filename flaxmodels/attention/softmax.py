"""A softmax that meets its keys a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# A hidden key's score lies so far below where the running peak starts that its weight is 0, even
# for a query that sees no key at all.
HIDDEN, _LOWEST_PEAK = -2e30, -1e30


class RunningSoftmax(NamedTuple):
    """For each query, the values' weighted sum so far, and the weights' own, relative to `peak`."""

    mixed: jax.Array
    total: jax.Array
    peak: jax.Array

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> "RunningSoftmax":
        """For queries [..., head_dim]."""
        total = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(jnp.zeros(shape, jnp.float32), total, total + _LOWEST_PEAK)

    def add(self, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "RunningSoftmax":
        """Takes in `scores` [..., keys]. `mix` multiplies their weights by the keys' values."""
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        mixed = self.mixed * fade + mix(weights)
        return RunningSoftmax(mixed, self.total * fade + weights.sum(-1, keepdims=True), peak)

    @property
    def share(self) -> jax.Array:
        """What turns a weight into a probability."""
        # The peak's own weight is 1, so only a query that sees nothing has a smaller total.
        return 1 / jnp.maximum(self.total, 0.5)
