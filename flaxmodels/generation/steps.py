"""The compiled parts of generation: a chunk of the prompts, the first token, and the loop."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flaxmodels.generation.sampling import BROKEN, Sampler
from flaxmodels.inference import jit_inference
from flaxmodels.layers.cache import KVCache
from flaxmodels.models import Model
from flaxmodels.models.params import Params
from flaxmodels.sharding import constrain

# The most tokens that one call of `decode` makes for a row.
LONGEST_BURST = 32


class DecodeState(NamedTuple):
    """Where each row stands.

    Attributes:
        token: its last token [batch], which the cache does not hold yet.
        remaining: how many more it may have [batch]; 0 once it has ended.
        seen: its tokens as a mask [batch, vocab], under a repetition penalty.
        step: how many tokens an unfinished row has had.
    """

    token: Any
    remaining: Any
    seen: Any
    step: Any


def _encode(model: Model, params: Params, ids: jax.Array, real: jax.Array, **past: Any) -> Any:
    output: Any = model.apply(
        {"params": params}, ids, real, use_cache=True, **past, method="encode"
    )
    cache: KVCache = output.past_key_values
    # Padding here only fills shapes, so it must not count as distance between tokens.
    return output.last_hidden_state, dataclasses.replace(cache, next_column=cache.lengths)


@functools.partial(jit_inference, static_argnums=(0, 1), donate_argnames="cache")
def prefill(
    model: Model,
    capacity: int,
    params: Params,
    cache: KVCache | None,
    last: jax.Array | None,
    ids: jax.Array,
    real: jax.Array,
) -> tuple[KVCache, jax.Array]:
    """Caches a chunk padded on the right, and updates each row's `last` state [batch, hidden]."""
    hidden, cache = _encode(model, params, ids, real, past_key_values=cache, max_cache_len=capacity)
    counts = real.sum(axis=1)
    found = jax.vmap(lambda row, count: row[count - 1])(hidden, counts)
    return cache, found if last is None else jnp.where(counts[:, None] > 0, found, last)


def _choose(
    model: Model, params: Params, sampler: Sampler, hidden: jax.Array, state: DecodeState
) -> DecodeState:
    _, remaining, seen, step = state
    logits: Any = model.apply({"params": params}, hidden, method="predict")
    # Every host reads the tokens, so they are whole on every device.
    token = constrain(sampler(logits, seen, step), None)
    if seen is not None:
        seen |= token[:, None] == jnp.arange(seen.shape[1])
    ends = sampler.is_stop(token) | (token == BROKEN)
    return DecodeState(token, jnp.where(ends, 0, jnp.maximum(remaining - 1, 0)), seen, step + 1)


first_token = jit_inference(_choose, static_argnums=0)


@functools.partial(jit_inference, static_argnums=0, donate_argnames="cache")
def decode(
    model: Model, params: Params, sampler: Sampler, cache: KVCache, state: DecodeState, count: int
) -> tuple[KVCache, DecodeState, jax.Array]:
    """Runs up to `count` more steps, and also returns their tokens [LONGEST_BURST, batch]."""
    first = state.step

    def goes_on(carry: Any) -> jax.Array:
        return (carry[1].step < first + count) & carry[1].remaining.any()

    def step(carry: Any) -> Any:
        cache, state, tokens = carry
        ids, live = jnp.maximum(state.token, 0)[:, None], state.remaining[:, None] > 0
        hidden, cache = _encode(model, params, ids, live, past_key_values=cache)
        following = _choose(model, params, sampler, hidden[:, 0], state)
        return cache, following, tokens.at[state.step - first].set(following.token)

    tokens = jnp.zeros((LONGEST_BURST, len(state.token)), jnp.int32)
    cache, state, tokens = jax.lax.while_loop(goes_on, step, (cache, state, tokens))
    return cache, state, constrain(tokens, None, None)
