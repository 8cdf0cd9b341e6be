"""The call that every family's transformer shares: inputs in, layers run, outputs collected."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from flaxmodels.configs import ModelConfig
from flaxmodels.errors import UserError
from flaxmodels.layers.cache import KVCache, check_cache
from flaxmodels.layers.context import Context, Record
from flaxmodels.layers.rope import rotation
from flaxmodels.layers.segments import number_segments, segment_lengths, segment_positions
from flaxmodels.layers.stack import StackOutput
from flaxmodels.models.outputs import BaseModelOutput
from flaxmodels.sharding import constrain


class Model(nn.Module):
    """The fields of every model.

    Attributes:
        config: the family's config.
        dtype: what matmuls compute in. Parameters may be stored in any float dtype.
        attention: the attention back end.
        remat: None, or the name of one of `layers.stack.REMAT_POLICIES`.
        unroll: compiles every layer, not one group in a loop, which spares a GPU from copying
            the activations that it keeps for the backward pass.
    """

    config: ModelConfig
    dtype: DTypeLike = jnp.float32
    attention: str = "auto"
    remat: str | None = None
    unroll: bool = False

    @nn.nowrap
    def with_same_fields(self, model_class: type["Model"]) -> "Model":
        return model_class(self.config, self.dtype, self.attention, self.remat, self.unroll)


class Encoder(Model):
    """A transformer without a head. A family sets up `embed_tokens`, `layers` and `norm`."""

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        past_key_values: KVCache | None = None,
        use_cache: bool | None = None,
        max_cache_len: int | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        deterministic: bool = True,
    ) -> BaseModelOutput:
        """Encodes rows of tokens.

        Args:
            input_ids: [batch, time].
            attention_mask: [batch, time], 0 at padding.
            position_ids: [batch or 1, time], for RoPE. The band follows the order in the row.
            inputs_embeds: [batch, time, hidden], in place of `input_ids`.
            segment_ids: [batch, time], to pack texts in a row. A text is a run of one id, and 0 is
                padding. Texts do not see each other, and positions restart in each.
            past_key_values: a causal model's cache of the tokens before these. The mask may then
                cover those too. A row that overflows the cache gives NaN.
            use_cache: whether to return the cache; by default if one was given.
            max_cache_len: the capacity of a new cache; by default `max_position_embeddings`.
            output_hidden_states: also return the first layer's input and each layer's output.
            output_attentions: also return each layer's dense probabilities.
            deterministic: False turns dropout on, which needs `rngs={"dropout": key}`.
        """
        x = self._embeddings(input_ids, inputs_embeds)
        cache = past_key_values
        if cache is not None:
            check_cache(cache, self.config, self.dtype, len(x))
            if output_attentions:
                raise UserError("output_attentions needs the whole text, and no past_key_values.")
            attention_mask = own_columns(attention_mask, x)
            if position_ids is None:
                position_ids = cache.next_column[:, None] + jnp.arange(x.shape[1])
        elif use_cache:
            capacity = (
                self.config.max_position_embeddings if max_cache_len is None else max_cache_len
            )
            cache = KVCache.empty(self.config, self.dtype, len(x), capacity)
        if cache is not None and segment_ids is not None:
            raise UserError("A cache holds one text a row, so it does not go with segment_ids.")
        _check_per_token(
            x, attention_mask=attention_mask, position_ids=position_ids, segment_ids=segment_ids
        )
        # The residual stream stays float32: rounding it at every sublayer is most of the error of
        # a bfloat16 model.
        x = self.prepare(x.astype(jnp.float32), deterministic)
        x = first = constrain(x, "batch", "time", None)
        contexts = self.contexts(
            x.shape[1],
            attention_mask,
            position_ids,
            segment_ids,
            deterministic=deterministic,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
        )
        if cache is None:
            x, records, _ = self.run_layers(x, contexts)
        else:
            is_new = past_key_values is None
            x, records, cache = self._run_cached(x, contexts, attention_mask, cache, is_new)
        x = self.norm(x)

        states, attentions, _ = zip(*records, strict=True)
        hidden_states = None
        if output_hidden_states:
            hidden_states = tuple(state.astype(x.dtype) for state in (first, *states[:-1], x))
        return BaseModelOutput(
            x,
            hidden_states=hidden_states,
            attentions=attentions if output_attentions else None,
            past_key_values=None if use_cache is False else cache,
        )

    def embed(self, ids: jax.Array) -> jax.Array:
        """What `inputs_embeds` stands in for."""
        return self.embed_tokens(ids)

    def prepare(self, x: jax.Array, deterministic: bool) -> jax.Array:
        """What lies between the embeddings and the first layer."""
        return x

    def run_layers(self, x: jax.Array, contexts: Mapping[str, Context]) -> StackOutput:
        return self.layers(x, contexts)

    def _run_cached(
        self,
        x: jax.Array,
        contexts: Mapping[str, Context],
        attention_mask: ArrayLike | None,
        cache: KVCache,
        is_new: bool,
    ) -> tuple[jax.Array, list[Record], KVCache]:
        real = jnp.ones(x.shape[:2]) if attention_mask is None else jnp.asarray(attention_mask)
        accesses, cache = cache.admit(real != 0, is_new)
        x, records, stores = self.run_layers(
            x,
            {kind: dataclasses.replace(contexts[kind], cache=accesses[kind]) for kind in contexts},
        )
        # A traced length cannot raise.
        x = jnp.where(cache.lengths[:, None, None] > cache.capacity, jnp.nan, x)
        return x, records, dataclasses.replace(cache, stores=stores)

    def _embeddings(
        self, input_ids: ArrayLike | None, inputs_embeds: ArrayLike | None
    ) -> jax.Array:
        if (input_ids is None) == (inputs_embeds is None):
            raise UserError("Give either input_ids or inputs_embeds.")
        if input_ids is None:
            x, width = jnp.asarray(inputs_embeds), self.config.hidden_size
            if x.ndim != 3 or x.shape[2] != width or not x.size:
                raise UserError(f"inputs_embeds must be [batch, time, {width}], not {x.shape}.")
            if self.is_initializing():
                self.embed_tokens(jnp.zeros((1, 1), jnp.int32))
            return x
        ids = jnp.asarray(input_ids)
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise UserError(f"input_ids must be integers [batch, time], not {jax.typeof(ids)}.")
        if ids.size == 1 and jax.sharding.get_abstract_mesh().size > 1:
            # A lone id compiles to a slice, for which every device would fetch the whole table.
            return self.embed(jnp.pad(ids, ((0, 0), (0, 1))))[:, :1]
        return self.embed(ids)

    def contexts(
        self,
        length: int,
        attention_mask: ArrayLike | None,
        position_ids: ArrayLike | None,
        segment_ids: ArrayLike | None,
        **flags: Any,
    ) -> dict[str, Context]:
        config = self.config
        numbers = number_segments(attention_mask, segment_ids)
        if position_ids is not None:
            positions = jnp.asarray(position_ids)
        elif segment_ids is not None:
            positions = segment_positions(segment_ids)
        else:
            positions = jnp.arange(length)[None]

        def text_lengths() -> jax.Array:
            if numbers is None:
                return positions.max() + 1
            if segment_ids is None:
                return jnp.where(numbers > 0, positions, 0).max() + 1
            return segment_lengths(positions, numbers)

        def context(layer_type: str) -> Context:
            rope, limit = config.rope(layer_type), config.max_position_embeddings
            tables = rotation(rope, config.head_dim, limit, positions, text_lengths)
            return Context(tables, numbers, config.window(layer_type), self.attention, **flags)

        return {layer_type: context(layer_type) for layer_type in sorted(set(config.layer_types))}


def own_columns(attention_mask: ArrayLike | None, x: jax.Array) -> jax.Array | None:
    """The part of a mask that is about `x` [batch, time, any], and not about cached tokens."""
    return None if attention_mask is None else jnp.asarray(attention_mask)[..., -x.shape[1] :]


def _check_per_token(x: jax.Array, **inputs: ArrayLike | None) -> None:
    batch, length = x.shape[:2]
    for name, values in inputs.items():
        allowed = [(batch, length), (1, length)] if name == "position_ids" else [(batch, length)]
        if values is not None and (shape := jnp.asarray(values).shape) not in allowed:
            raise UserError(f"{name} must have the shape {(batch, length)}, not {shape}.")
