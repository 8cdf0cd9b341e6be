"""UltraBERT (arXiv 2610.15028): Llama's block made bidirectional, banded in two layers of three."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.configs import ModelConfig, UltrabertConfig
from flaxmodels.layers.activations import activate
from flaxmodels.layers.attention import SelfAttention
from flaxmodels.layers.context import Aux, Context, Contexts
from flaxmodels.layers.linear import Dense, Embed, Unembed, residual_dtype
from flaxmodels.layers.mlp import GatedMLP
from flaxmodels.layers.norm import Norm
from flaxmodels.layers.stack import StackAux
from flaxmodels.models import heads
from flaxmodels.models.transformer import Transformer


def _init(config: ModelConfig) -> Initializer:
    return nn.initializers.normal(config.initializer_range)


class UltrabertLayer(nn.Module):
    """Applies attention and then the MLP, each to the norm of the residual stream."""

    config: UltrabertConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        config, init = self.config, _init(self.config)
        norm = functools.partial(Norm, config.rms_norm_eps, self.dtype)
        shared, wide = (config, self.dtype, init, init), residual_dtype(self.dtype)
        attention = SelfAttention(*shared, output_dtype=wide, name="attention")
        mlp = GatedMLP(*shared, config.hidden_act, output_dtype=wide, name="mlp")

        attended, aux = attention(norm(name="attention_norm")(x, context), context)
        x += attended
        x += mlp(norm(name="mlp_norm")(x, context), context)
        return x, aux


class UltrabertModel(Transformer):
    """Maps tokens to their final hidden states."""

    config: UltrabertConfig

    def setup(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        self.embed_tokens = Embed(shape, _init(config), config.pad_token_id)
        self.layers = self.stack(UltrabertLayer, config.layer_types)
        self.norm = Norm(config.rms_norm_eps, self.dtype)

    def forward(self, tokens: jax.Array, contexts: Contexts) -> tuple[jax.Array, StackAux]:
        x = self.embed(tokens)
        x, aux = self.layers(x, contexts)
        return self.norm(x), aux


class UltrabertPredictionHead(nn.Module):
    """Applies two dense layers with GELU, before the projection onto the vocabulary."""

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
        self.decoder = Unembed(self.config.vocab_size, self.dtype, _init(self.config))


class UltrabertForSequenceClassification(heads.SequenceClassifier):
    def setup(self) -> None:
        _set_up_classifier(self, self.config.num_labels, self.config.classifier_dropout)


class UltrabertForTokenClassification(heads.TokenClassifier):
    def setup(self) -> None:
        _set_up_classifier(self, self.config.num_labels, self.config.classifier_dropout)


class UltrabertForQuestionAnswering(heads.SpanExtractor):
    def setup(self) -> None:
        _set_up_classifier(self, classes=2, dropout_rate=0.0)


def _set_up_classifier(task: heads.TaskModel, classes: int, dropout_rate: float) -> None:
    task.model = task.with_same_fields(UltrabertModel)
    task.dropout = nn.Dropout(dropout_rate)
    task.classifier = Dense((classes,), jnp.float32, _init(task.config), use_bias=True)
