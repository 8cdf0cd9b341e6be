"""From logits to a token, by transformers' rules in transformers' order."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from flaxmodels.generation.settings import GenerationConfig

# Stands for the token of a row whose logits hold a NaN.
BROKEN = -1


@struct.dataclass
class Sampler:
    """A rule that is off is None. The others' values are traced, so new ones compile nothing.

    Attributes:
        seeds: uint32 [batch, 2]. A row's draws depend on its seed and the step alone.
    """

    seeds: jax.typing.ArrayLike
    stop_ids: jax.typing.ArrayLike
    min_new_tokens: int | None
    repetition_penalty: float | None
    temperature: float | None
    top_p: float | None
    min_p: float | None
    top_k: int | None = struct.field(pytree_node=False)

    @classmethod
    def of(cls, settings: GenerationConfig, seeds: np.ndarray) -> Self:
        """Returns the sampler that `settings` ask for, with a seed for each row."""
        samples = not settings.is_greedy
        penalty = settings.repetition_penalty
        return cls(
            seeds,
            np.array(settings.eos_token_id, np.int32),
            settings.min_new_tokens or None,
            penalty if penalty != 1 else None,
            settings.temperature if samples else None,
            settings.top_p if samples and settings.top_p < 1 else None,
            settings.min_p if samples and settings.min_p else None,
            settings.top_k if samples and settings.top_k else None,
        )

    def is_stop(self, tokens: jax.Array) -> jax.Array:
        """Returns which of `tokens` are stop ids."""
        return (tokens[..., None] == self.stop_ids).any(axis=-1)

    def __call__(self, logits: jax.Array, seen: jax.Array | None, step: jax.Array) -> jax.Array:
        """Chooses each row's new token number `step`. `seen` [batch, vocab] marks its tokens."""
        is_broken = jnp.isnan(logits.sum(axis=1))
        if (penalty := self.repetition_penalty) is not None and seen is not None:
            penalized = jnp.where(logits < 0, logits * penalty, logits / penalty)
            logits = jnp.where(seen, penalized, logits)
        if self.min_new_tokens is not None:
            too_soon = self.is_stop(jnp.arange(logits.shape[1])) & (step < self.min_new_tokens)
            logits = jnp.where(too_soon, -jnp.inf, logits)
        if self.temperature is None:
            tokens = logits.argmax(axis=1).astype(jnp.int32)
        else:
            tokens = self._draw(logits, self.temperature, step)
        return jnp.where(is_broken, BROKEN, tokens)

    def _draw(self, logits: jax.Array, temperature: float, step: jax.Array) -> jax.Array:
        vocabulary, ids = logits.shape[1], None
        if self.top_k is not None or self.top_p is not None:
            logits, ids = jax.lax.top_k(logits, min(self.top_k or vocabulary, vocabulary))
        shifted = logits - logits.max(axis=1, keepdims=True)
        # The least temperatures are 0 in float32.
        logits = jnp.where(shifted < 0, shifted / temperature, 0)
        if self.top_p is not None:
            probs = jax.nn.softmax(logits)
            before = (jnp.cumsum(probs, axis=1) - probs).at[:, 0].set(-1)
            logits = jnp.where(before < self.top_p, logits, -jnp.inf)
        if self.min_p is not None:
            logits = jnp.where(jnp.exp(logits) >= self.min_p, logits, -jnp.inf)

        def draw(seed: jax.Array, logits: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            return jax.random.categorical(jax.random.fold_in(key, step), logits)

        drawn = jax.vmap(draw)(jnp.asarray(self.seeds), logits).astype(jnp.int32)
        return drawn if ids is None else jnp.take_along_axis(ids, drawn[:, None], axis=1)[:, 0]
