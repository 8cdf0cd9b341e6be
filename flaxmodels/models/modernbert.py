"""ModernBERT (arXiv 2412.13663): pre-norm GeGLU blocks, global in every third layer from 0."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.configs import ModernBertConfig
from flaxmodels.layers.activations import activate
from flaxmodels.layers.attention import SelfAttention
from flaxmodels.layers.context import Context, Record
from flaxmodels.layers.linear import Decoder, Dense, Embed, residual_dtype
from flaxmodels.layers.mlp import GatedMLP
from flaxmodels.layers.norm import Norm
from flaxmodels.layers.stack import LayerStack, StackOutput, rematerialised
from flaxmodels.models import heads
from flaxmodels.models.transformer import Encoder


def _init(config: ModernBertConfig, deviation: float) -> Initializer:
    cutoff = config.initializer_cutoff_factor
    return nn.initializers.truncated_normal(deviation, lower=-cutoff, upper=cutoff)


def _output_init(config: ModernBertConfig) -> Initializer:
    return _init(config, config.initializer_range / (2 * config.num_hidden_layers) ** 0.5)


def _norm(config: ModernBertConfig, dtype: DTypeLike, **name: Any) -> Norm:
    return Norm(config.norm_eps, dtype, centred=True, use_bias=config.norm_bias, **name)


class ModernBertLayer(nn.Module):
    config: ModernBertConfig
    dtype: DTypeLike
    is_first: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Record]:
        config = self.config
        shared = config, self.dtype, _init(config, config.initializer_range), _output_init(config)
        norm, wide = functools.partial(_norm, config, self.dtype), residual_dtype(self.dtype)
        attention = SelfAttention(*shared, wide, name="attention")
        mlp = GatedMLP(*shared, config.hidden_activation, config.mlp_dropout, wide, name="mlp")

        # The first layer's input has just been through the embeddings' norm.
        normed = x if self.is_first else norm(name="attention_norm")(x, context)
        attended, record = attention(normed, context)
        x += nn.Dropout(config.attention_dropout)(attended, context.deterministic)
        x += mlp(norm(name="mlp_norm")(x, context), context)
        return x, context.record(x, record)


class ModernBertModel(Encoder):
    config: ModernBertConfig

    def setup(self) -> None:
        config = self.config
        shape = config.vocab_size, config.hidden_size
        layer = functools.partial(rematerialised(ModernBertLayer, self.remat), config, self.dtype)
        init = _init(config, config.initializer_range)
        self.embed_tokens = Embed(shape, init, config.pad_token_id)
        self.embed_norm = _norm(config, jnp.float32)
        self.embed_dropout = nn.Dropout(config.embedding_dropout)
        self.first_layer = layer(is_first=True)
        self.layers = LayerStack(layer, config.layer_types[1:], self.unroll)
        self.norm = _norm(config, self.dtype)

    def prepare(self, x: jax.Array, deterministic: bool) -> jax.Array:
        return self.embed_dropout(self.embed_norm(x), deterministic)

    def run_layers(self, x: jax.Array, contexts: Mapping[str, Context]) -> StackOutput:
        x, first = self.first_layer(x, contexts[self.config.layer_types[0]])
        rest = self.layers(x, contexts)
        return rest._replace(records=[first, *rest.records])


class ModernBertPredictionHead(nn.Module):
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
        self.decoder = Decoder(config.vocab_size, self.dtype, init, config.decoder_bias)


class _ModernBertClassifier(heads.TaskModel):
    config: ModernBertConfig

    def setup(self) -> None:
        config = self.config
        self.model = self.with_same_fields(ModernBertModel)
        self.head = ModernBertPredictionHead(config, self.dtype)
        self.dropout = nn.Dropout(config.classifier_dropout)
        classes = 2 if isinstance(self, heads.SpanExtractor) else config.num_labels
        init = _init(config, config.hidden_size**-0.5)
        self.classifier = Dense((classes,), jnp.float32, init, use_bias=True)


class ModernBertForSequenceClassification(_ModernBertClassifier, heads.SequenceClassifier):
    pass


class ModernBertForTokenClassification(_ModernBertClassifier, heads.TokenClassifier):
    pass


class ModernBertForQuestionAnswering(_ModernBertClassifier, heads.SpanExtractor):
    pass
