"""Gemma 3's text model (arXiv 2503.19786): five local layers to each global one, and QK-norm."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flaxmodels.configs import Gemma3TextConfig
from flaxmodels.layers.attention import SelfAttention
from flaxmodels.layers.context import Aux, Context, Contexts
from flaxmodels.layers.linear import Embed
from flaxmodels.layers.mlp import GatedMLP
from flaxmodels.layers.norm import Norm
from flaxmodels.layers.stack import StackAux
from flaxmodels.models import decoder_heads
from flaxmodels.models.transformer import Transformer


class Gemma3Layer(nn.Module):
    """Applies attention and then the MLP, with a norm before and after each.

    Queries and keys are normed too, which bounds the scores in place of Gemma 2's soft cap.
    """

    config: Gemma3TextConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        config, init = self.config, nn.initializers.normal(self.config.initializer_range)
        norm = functools.partial(Norm, config.rms_norm_eps, scale_offset=1.0)
        qk_norm = functools.partial(norm, self.dtype)
        attention = SelfAttention(config, self.dtype, init, init, qk_norm=qk_norm, name="attention")
        mlp = GatedMLP(config, self.dtype, init, init, config.hidden_activation, name="mlp")

        attended, aux = attention(norm(self.dtype, name="attention_norm")(x, context), context)
        x += norm(jnp.float32, name="post_attention_norm")(attended)
        transformed = mlp(norm(self.dtype, name="mlp_norm")(x, context), context)
        x += norm(jnp.float32, name="post_mlp_norm")(transformed)
        return x, aux


class Gemma3TextModel(Transformer):
    """Maps tokens to their final hidden states."""

    config: Gemma3TextConfig

    def setup(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        init = nn.initializers.normal(config.initializer_range)
        # transformers rounds this factor to the model's dtype too.
        scale = float(jnp.dtype(self.dtype).type(config.hidden_size**0.5))
        self.embed_tokens = Embed(shape, init, config.pad_token_id, scale)
        self.layers = self.stack(Gemma3Layer, config.layer_types)
        self.norm = Norm(config.rms_norm_eps, self.dtype, scale_offset=1.0)

    def forward(self, tokens: jax.Array, contexts: Contexts) -> tuple[jax.Array, StackAux]:
        x = self.embed(tokens)
        x, aux = self.layers(x, contexts)
        return self.norm(x), aux


class Gemma3ForCausalLM(decoder_heads.CausalLM):
    transformer = Gemma3TextModel


class Gemma3TextForSequenceClassification(decoder_heads.LastTokenClassifier):
    transformer = Gemma3TextModel
