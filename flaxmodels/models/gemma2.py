"""Gemma 2 (arXiv 2408.00118): local and global layers in turn, each sublayer normed twice."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flaxmodels.configs import Gemma2Config
from flaxmodels.layers.attention import SelfAttention
from flaxmodels.layers.context import Aux, Context, Contexts
from flaxmodels.layers.linear import Embed
from flaxmodels.layers.mlp import GatedMLP
from flaxmodels.layers.norm import Norm
from flaxmodels.layers.stack import StackAux
from flaxmodels.models import decoder_heads
from flaxmodels.models.transformer import Transformer


class Gemma2Layer(nn.Module):
    """Applies attention and then the MLP, with a norm before and after each."""

    config: Gemma2Config
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        config, init = self.config, nn.initializers.normal(self.config.initializer_range)
        norm = functools.partial(Norm, config.rms_norm_eps, scale_offset=1.0)
        attention = SelfAttention(config, self.dtype, init, init, name="attention")
        mlp = GatedMLP(config, self.dtype, init, init, config.hidden_activation, name="mlp")

        attended, aux = attention(norm(self.dtype, name="attention_norm")(x, context), context)
        x += norm(jnp.float32, name="post_attention_norm")(attended)
        transformed = mlp(norm(self.dtype, name="mlp_norm")(x, context), context)
        x += norm(jnp.float32, name="post_mlp_norm")(transformed)
        return x, aux


class Gemma2Model(Transformer):
    """Maps tokens to their final hidden states."""

    config: Gemma2Config

    def setup(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        init = nn.initializers.normal(config.initializer_range)
        # The published models were trained with this factor rounded: 59.75, not 59.87, for 9B.
        scale = float(jnp.dtype(self.dtype).type(config.hidden_size**0.5))
        self.embed_tokens = Embed(shape, init, config.pad_token_id, scale)
        self.layers = self.stack(Gemma2Layer, config.layer_types)
        self.norm = Norm(config.rms_norm_eps, self.dtype, scale_offset=1.0)

    def forward(self, tokens: jax.Array, contexts: Contexts) -> tuple[jax.Array, StackAux]:
        x = self.embed(tokens)
        x, aux = self.layers(x, contexts)
        return self.norm(x), aux


class Gemma2ForCausalLM(decoder_heads.CausalLM):
    transformer = Gemma2Model


class Gemma2ForSequenceClassification(decoder_heads.LastTokenClassifier):
    transformer = Gemma2Model


class Gemma2ForTokenClassification(decoder_heads.EachTokenClassifier):
    transformer = Gemma2Model
