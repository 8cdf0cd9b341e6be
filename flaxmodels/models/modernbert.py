"""ModernBERT (arXiv 2412.13663): pre-norm GeGLU blocks, global in every third layer from 0."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.configs import ModernBertConfig
from flaxmodels.layers.activations import activate
from flaxmodels.layers.attention import SelfAttention
from flaxmodels.layers.context import Aux, Context, Contexts
from flaxmodels.layers.linear import Dense, Embed, Unembed, residual_dtype
from flaxmodels.layers.mlp import GatedMLP
from flaxmodels.layers.norm import Norm
from flaxmodels.layers.stack import StackAux, with_remat
from flaxmodels.models import heads
from flaxmodels.models.transformer import Transformer


def _init(config: ModernBertConfig, deviation: float) -> Initializer:
    cutoff = config.initializer_cutoff_factor
    return nn.initializers.truncated_normal(deviation, lower=-cutoff, upper=cutoff)


def _output_init(config: ModernBertConfig) -> Initializer:
    return _init(config, config.initializer_range / (2 * config.num_hidden_layers) ** 0.5)


def _norm(config: ModernBertConfig, dtype: DTypeLike, **name: Any) -> Norm:
    return Norm(config.norm_eps, dtype, centered=True, use_bias=config.norm_bias, **name)


class ModernBertLayer(nn.Module):
    """Applies attention and then the MLP, each to the norm of the residual stream."""

    config: ModernBertConfig
    dtype: DTypeLike
    is_first: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        config = self.config
        shared = config, self.dtype, _init(config, config.initializer_range), _output_init(config)
        norm, wide = functools.partial(_norm, config, self.dtype), residual_dtype(self.dtype)
        attention = SelfAttention(*shared, wide, name="attention")
        mlp = GatedMLP(*shared, config.hidden_activation, config.mlp_dropout, wide, name="mlp")

        # The first layer's input has just been through the embeddings' norm.
        normed = x if self.is_first else norm(name="attention_norm")(x, context)
        attended, aux = attention(normed, context)
        x += nn.Dropout(config.attention_dropout)(attended, context.deterministic)
        x += mlp(norm(name="mlp_norm")(x, context), context)
        return x, aux


class ModernBertModel(Transformer):
    """Maps tokens to their final hidden states."""

    config: ModernBertConfig

    def setup(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        init = _init(config, config.initializer_range)
        self.embed_tokens = Embed(shape, init, config.pad_token_id)
        self.embed_norm = _norm(config, jnp.float32)
        self.embed_dropout = nn.Dropout(config.embedding_dropout)
        self.layers = self.stack(ModernBertLayer, config.layer_types[1:])
        self.first_layer = with_remat(ModernBertLayer, self.remat)(config, self.dtype, True)
        self.norm = _norm(config, self.dtype)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.embed_norm(super().embed(tokens))

    def forward(self, tokens: jax.Array, contexts: Contexts) -> tuple[jax.Array, StackAux]:
        context = contexts[self.config.layer_types[0]]
        embedded = self.embed_dropout(self.embed(tokens), context.deterministic)
        x, first = self.first_layer(embedded, context)
        x, aux = self.layers(x, contexts)
        return self.norm(x), aux.after(embedded, first)


class ModernBertPredictionHead(nn.Module):
    """Applies a dense layer, the activation and a norm, before any head's last projection."""

    config: ModernBertConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        x = Dense(
            (config.hidden_size,),
            self.dtype,
            _output_init(config),
            config.classifier_bias,
            output_dtype=jnp.float32,
            name="dense",
        )(x)
        return _norm(config, jnp.float32, name="norm")(activate(config.classifier_activation, x))


class ModernBertForMaskedLM(heads.MaskedLM):
    config: ModernBertConfig

    def setup(self) -> None:
        config = self.config
        self.model = self.with_same_fields(ModernBertModel)
        self.head = ModernBertPredictionHead(config, self.dtype)
        init = _output_init(config)
        self.decoder = Unembed(config.vocab_size, self.dtype, init, config.decoder_bias)


class ModernBertForSequenceClassification(heads.SequenceClassifier):
    config: ModernBertConfig

    def setup(self) -> None:
        _set_up_classifier(self, self.config, self.config.num_labels)


class ModernBertForTokenClassification(heads.TokenClassifier):
    config: ModernBertConfig

    def setup(self) -> None:
        _set_up_classifier(self, self.config, self.config.num_labels)


class ModernBertForQuestionAnswering(heads.SpanExtractor):
    config: ModernBertConfig

    def setup(self) -> None:
        _set_up_classifier(self, self.config, classes=2)


def _set_up_classifier(task: heads.TaskModel, config: ModernBertConfig, classes: int) -> None:
    task.model = task.with_same_fields(ModernBertModel)
    task.head = ModernBertPredictionHead(config, task.dtype)
    task.dropout = nn.Dropout(config.classifier_dropout)
    init = _init(config, config.hidden_size**-0.5)
    task.classifier = Dense((classes,), jnp.float32, init, use_bias=True)
