"""UltraBERT (arXiv 2610.15028): Llama's block made bidirectional, banded in two layers of three."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.configs import UltrabertConfig
from flaxmodels.layers.activations import activate
from flaxmodels.layers.attention import SelfAttention
from flaxmodels.layers.context import Context, Record
from flaxmodels.layers.linear import Decoder, Dense, Embed, residual_dtype
from flaxmodels.layers.mlp import GatedMLP
from flaxmodels.layers.norm import Norm
from flaxmodels.layers.stack import LayerStack, rematerialised
from flaxmodels.models import heads
from flaxmodels.models.transformer import Encoder


def _init(config: UltrabertConfig) -> Initializer:
    return nn.initializers.normal(config.initializer_range)


class UltrabertLayer(nn.Module):
    config: UltrabertConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Record]:
        config, init = self.config, _init(self.config)
        norm = functools.partial(Norm, config.rms_norm_eps, self.dtype)
        shared, wide = (config, self.dtype, init, init), residual_dtype(self.dtype)
        attention = SelfAttention(*shared, output_dtype=wide, name="attention")
        mlp = GatedMLP(*shared, config.hidden_act, output_dtype=wide, name="mlp")

        attended, record = attention(norm(name="attention_norm")(x, context), context)
        x += attended
        x += mlp(norm(name="mlp_norm")(x, context), context)
        return x, context.record(x, record)


class UltrabertModel(Encoder):
    config: UltrabertConfig

    def setup(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        layer = functools.partial(rematerialised(UltrabertLayer, self.remat), config, self.dtype)
        self.embed_tokens = Embed(shape, _init(config), config.pad_token_id)
        self.layers = LayerStack(layer, config.layer_types, self.unroll)
        self.norm = Norm(config.rms_norm_eps, self.dtype)


class UltrabertPredictionHead(nn.Module):
    config: UltrabertConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        widths = {"linear1": config.prediction_head_size, "linear2": config.hidden_size}
        for name, width in widths.items():
            linear = Dense((width,), self.dtype, _init(config), output_dtype=jnp.float32, name=name)
            x = activate("gelu_pytorch_tanh", linear(x))
        return x


class UltrabertForMaskedLM(heads.MaskedLM):
    config: UltrabertConfig

    def setup(self) -> None:
        self.model = self.with_same_fields(UltrabertModel)
        self.head = UltrabertPredictionHead(self.config, self.dtype)
        self.decoder = Decoder(self.config.vocab_size, self.dtype, _init(self.config))


class _UltrabertClassifier(heads.TaskModel):
    config: UltrabertConfig

    def setup(self) -> None:
        config, spans = self.config, isinstance(self, heads.SpanExtractor)
        self.model = self.with_same_fields(UltrabertModel)
        self.head = lambda hidden: hidden
        self.dropout = nn.Dropout(0.0 if spans else config.classifier_dropout)
        classes = 2 if spans else config.num_labels
        self.classifier = Dense((classes,), jnp.float32, _init(config), use_bias=True)


class UltrabertForSequenceClassification(_UltrabertClassifier, heads.SequenceClassifier):
    pass


class UltrabertForTokenClassification(_UltrabertClassifier, heads.TokenClassifier):
    pass


class UltrabertForQuestionAnswering(_UltrabertClassifier, heads.SpanExtractor):
    pass
