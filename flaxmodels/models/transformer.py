"""What surrounds each family's forward pass: its arguments, the cache and its outputs."""

import dataclasses
import functools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from flaxmodels.configs import ModelConfig
from flaxmodels.errors import UserError
from flaxmodels.layers.cache import KVCache, check_cache
from flaxmodels.layers.context import Contexts
from flaxmodels.layers.stack import LayerStack, StackAux, with_remat
from flaxmodels.models.inputs import check_per_token, checked_tokens, layer_contexts, own_columns
from flaxmodels.models.outputs import BaseModelOutput
from flaxmodels.sharding import constrain


class Model(nn.Module):
    """Holds the fields of every model.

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
        """Returns a module of `model_class` with this one's fields."""
        return model_class(self.config, self.dtype, self.attention, self.remat, self.unroll)


class Transformer(Model):
    """A model without a head. A family sets up its modules, and writes `forward`."""

    def forward(self, tokens: jax.Array, contexts: Contexts) -> tuple[jax.Array, StackAux]:
        """Returns the final hidden states [batch, time, hidden], and what the layers reported.

        Args:
            tokens: what `embed` takes.
            contexts: what the layers take.
        """
        raise NotImplementedError

    def embed(self, tokens: jax.Array) -> jax.Array:
        """Looks up ids [batch, time], or passes on embeddings that were given in their place."""
        if tokens.ndim == 3 and self.is_initializing():
            self.embed_tokens(jnp.zeros((1, 1), jnp.int32))
        x = tokens if tokens.ndim == 3 else self.embed_tokens(tokens)
        # The residual stream stays float32: rounding it at every sublayer is most of the error of
        # a bfloat16 model.
        return constrain(x.astype(jnp.float32), "batch", "time", None)

    @nn.nowrap
    def stack(self, layer_class: type[nn.Module], layer_types: Sequence[str]) -> LayerStack:
        """Returns a stack of `layer_class(config, dtype)`, under this model's remat and unroll."""
        new_layer = functools.partial(with_remat(layer_class, self.remat), self.config, self.dtype)
        return LayerStack(new_layer, layer_types, self.unroll)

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
        """Checks the arguments, and runs `forward` on rows of tokens.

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
        config, cache = self.config, past_key_values
        tokens = checked_tokens(config, input_ids, inputs_embeds)
        batch, length = tokens.shape[:2]
        if cache is not None:
            check_cache(cache, config, self.dtype, batch)
            if output_attentions:
                raise UserError("output_attentions needs the whole text, and no past_key_values.")
            attention_mask = own_columns(attention_mask, tokens)
            if position_ids is None:
                position_ids = cache.next_column[:, None] + jnp.arange(length)
        elif use_cache:
            capacity = config.max_position_embeddings if max_cache_len is None else max_cache_len
            cache = KVCache.empty(config, self.dtype, batch, capacity)
        if cache is not None and segment_ids is not None:
            raise UserError("A cache holds one text a row, so it does not go with segment_ids.")
        per_token = {
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "segment_ids": segment_ids,
        }
        check_per_token(tokens, **per_token)
        # Drawing weights, or asking for their shapes, needs no kernel and no check of one.
        spares_kernels = self.is_initializing() and self.attention != "reference"
        contexts = layer_contexts(
            config,
            length,
            **per_token,
            backend="xla" if spares_kernels else self.attention,
            deterministic=deterministic,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
        )

        if cache is None:
            x, aux = self.forward(tokens, contexts)
        else:
            is_new = past_key_values is None
            x, aux, cache = self._forward_with_cache(
                tokens, contexts, attention_mask, cache, is_new
            )
        states = (*aux.inputs, x) if output_hidden_states else None
        return BaseModelOutput(
            x,
            hidden_states=jax.tree.map(lambda state: state.astype(x.dtype), states),
            attentions=aux.probabilities if output_attentions else None,
            past_key_values=None if use_cache is False else cache,
        )

    def _forward_with_cache(
        self,
        tokens: jax.Array,
        contexts: Contexts,
        attention_mask: ArrayLike | None,
        cache: KVCache,
        is_new: bool,
    ) -> tuple[jax.Array, StackAux, KVCache]:
        real = jnp.ones(tokens.shape[:2]) if attention_mask is None else jnp.asarray(attention_mask)
        accesses, cache = cache.admit(real != 0, is_new)
        contexts = {x: dataclasses.replace(contexts[x], cache=accesses[x]) for x in contexts}
        x, aux = self.forward(tokens, contexts)
        # A traced length cannot raise.
        x = jnp.where(cache.lengths[:, None, None] > cache.capacity, jnp.nan, x)
        return x, aux, dataclasses.replace(cache, stores=dict(aux.caches))
