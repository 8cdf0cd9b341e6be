"""The attention sublayer: projections and RoPE around the one attention function."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.attention import attention, attention_weights
from flaxmodels.configs import ModelConfig
from flaxmodels.layers import fused
from flaxmodels.layers.context import Aux, Context
from flaxmodels.layers.linear import Dense
from flaxmodels.layers.rope import apply_rope
from flaxmodels.sharding import constrain


class SelfAttention(nn.Module):
    """Maps [batch, time, hidden] to the same, and to an `Aux`.

    `qk_norm(name=NAME)` builds a norm, which each head of the queries or keys gets before RoPE.
    """

    config: ModelConfig
    dtype: DTypeLike
    input_init: Initializer
    output_init: Initializer
    output_dtype: DTypeLike | None = None
    qk_norm: Callable[..., nn.Module] | None = None

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        config = self.config
        dense = functools.partial(Dense, dtype=self.dtype, use_bias=config.attention_bias)

        q_proj, k_proj, v_proj = (
            dense((heads, config.head_dim), kernel_init=self.input_init, name=name)
            for name, heads in [
                ("q_proj", config.num_attention_heads),
                ("k_proj", config.num_key_value_heads),
                ("v_proj", config.num_key_value_heads),
            ]
        )
        if not self.qk_norm and (rotated := fused.rotated_projections(x, q_proj, k_proj, context)):
            query, key = rotated
        else:
            query, key = q_proj(x), k_proj(x)
            if self.qk_norm:
                query, key = self.qk_norm(name="q_norm")(query), self.qk_norm(name="k_norm")(key)
            query, key = apply_rope(query, context.rotation), apply_rope(key, context.rotation)
        query, key, value = (
            constrain(y, "batch", "time", "heads", "head_dim") for y in (query, key, v_proj(x))
        )

        options: dict[str, Any] = {
            "window": context.window,
            "segment_ids": context.segment_ids,
            "scale": config.attention_scale,
            "soft_cap": config.attn_logit_softcapping,
        }
        if config.attention_dropout and not context.deterministic:
            options["dropout_rate"] = config.attention_dropout
            options["dropout_rng"] = self.make_rng("dropout")
        attended, aux = _attend(query, key, value, context, options)
        attended = constrain(attended, "batch", "time", "heads", "head_dim")

        o_proj = dense(
            x.shape[-1:],
            kernel_init=self.output_init,
            input_axes=2,
            output_dtype=self.output_dtype,
            name="o_proj",
        )
        return o_proj(attended), aux


def _attend(
    query: jax.Array, key: jax.Array, value: jax.Array, context: Context, options: dict[str, Any]
) -> tuple[jax.Array, Aux]:
    # Only the reference drops the very probabilities that are reported.
    backend = "reference" if context.output_attentions else context.backend
    store = None
    if (cache := context.cache) is not None:
        store = cache.written(key, value)
        if query.shape[1] == 1 and backend != "reference" and "dropout_rng" not in options:
            return cache.attend_in_place(query, store, **options), Aux(cache=store)
        key, value, tokens = cache.with_past(key, value)
        options = options | tokens
        # No kernel takes a cache's positions, so a model that names one would be refused.
        backend = "xla" if tokens and backend != "reference" else backend
    attended = attention(query, key, value, backend=backend, **options)
    weights = attention_weights(query, key, **options) if context.output_attentions else None
    return attended, Aux(weights, store)
