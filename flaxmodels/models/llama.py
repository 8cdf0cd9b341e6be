"""Llama (arXiv 2302.13971): pre-norm SwiGLU blocks, causal and global in every layer."""

import functools

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from flaxmodels.configs import LlamaConfig
from flaxmodels.layers.attention import SelfAttention
from flaxmodels.layers.context import Aux, Context, Contexts
from flaxmodels.layers.linear import Embed, residual_dtype
from flaxmodels.layers.mlp import GatedMLP
from flaxmodels.layers.norm import Norm
from flaxmodels.layers.stack import StackAux
from flaxmodels.models import decoder_heads
from flaxmodels.models.transformer import Transformer


class LlamaLayer(nn.Module):
    """Applies attention and then the MLP, each to the norm of the residual stream."""

    config: LlamaConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        config, init = self.config, nn.initializers.normal(self.config.initializer_range)
        norm = functools.partial(Norm, config.rms_norm_eps, self.dtype)
        shared, wide = (config, self.dtype, init, init), residual_dtype(self.dtype)
        attention = SelfAttention(*shared, output_dtype=wide, name="attention")
        mlp = GatedMLP(*shared, config.hidden_act, output_dtype=wide, name="mlp")

        attended, aux = attention(norm(name="attention_norm")(x, context), context)
        x += attended
        x += mlp(norm(name="mlp_norm")(x, context), context)
        return x, aux


class LlamaModel(Transformer):
    """Maps tokens to their final hidden states."""

    config: LlamaConfig

    def setup(self) -> None:
        config, init = self.config, nn.initializers.normal(self.config.initializer_range)
        shape = config.vocab_size, config.hidden_size
        self.embed_tokens = Embed(shape, init, config.pad_token_id)
        self.layers = self.stack(LlamaLayer, config.layer_types)  # type: ignore[operator]
        self.norm = Norm(config.rms_norm_eps, self.dtype)

    def forward(self, tokens: jax.Array, contexts: Contexts) -> tuple[jax.Array, StackAux]:
        x = self.embed(tokens)
        x, aux = self.layers(x, contexts)
        return self.norm(x), aux


class LlamaForCausalLM(decoder_heads.CausalLM):
    transformer = LlamaModel


class LlamaForSequenceClassification(decoder_heads.LastTokenClassifier):
    transformer = LlamaModel


class LlamaForTokenClassification(decoder_heads.EachTokenClassifier):
    transformer = LlamaModel
