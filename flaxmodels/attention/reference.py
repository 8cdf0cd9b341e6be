"""Dense float32 attention: the definition that every other back end is held to."""

import jax
import jax.numpy as jnp

from flaxmodels.ops.mask import Spec, visible


def weights(query: jax.Array, key: jax.Array, spec: Spec) -> jax.Array:
    """Returns the float32 probabilities [batch, heads, queries, keys], after dropout."""
    key = _repeat_heads(key, query.shape[2])
    scores = jnp.einsum("btnh,bsnh->bnts", query.astype(jnp.float32), key, precision="highest")
    scores *= spec.scale
    if spec.soft_cap is not None:
        scores = spec.soft_cap * jnp.tanh(scores / spec.soft_cap)
    queries, keys = spec.queries.filled(*query.shape[:2]), spec.keys.filled(*key.shape[:2])
    mask = visible(queries, keys, spec.window)[..., None, :, :]
    scores = jnp.where(mask, scores, jnp.finfo(jnp.float32).min)
    probabilities = jax.nn.softmax(scores) * mask
    if spec.dropout_rng is not None:
        kept = jax.random.bernoulli(spec.dropout_rng, 1 - spec.dropout_rate, scores.shape)
        probabilities *= kept / (1 - spec.dropout_rate)
    return probabilities


def attend(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    """Returns attention's output, in the dtype of `query`."""
    value = _repeat_heads(value, query.shape[2])
    output = jnp.einsum("bnts,bsnh->btnh", weights(query, key, spec), value, precision="highest")
    return output.astype(query.dtype)


def _repeat_heads(x: jax.Array, heads: int) -> jax.Array:
    return jnp.repeat(x.astype(jnp.float32), heads // x.shape[2], axis=2)
