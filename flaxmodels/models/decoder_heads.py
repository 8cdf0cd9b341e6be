"""The heads of the causal families. A family names its `transformer`, and nothing else."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flaxmodels.configs import DecoderConfig
from flaxmodels.errors import UserError
from flaxmodels.layers.linear import Dense, Unembed
from flaxmodels.layers.segments import number_segments, pool
from flaxmodels.models import heads
from flaxmodels.models.inputs import own_columns
from flaxmodels.models.losses import cross_entropy, next_token_labels
from flaxmodels.models.outputs import LogitsOutput
from flaxmodels.models.transformer import Transformer


def _init(config: DecoderConfig) -> nn.initializers.Initializer:
    return nn.initializers.normal(config.initializer_range)


class CausalLM(heads.VocabularyHead):
    """Gives logits [batch, time, vocab] for the token after each one."""

    config: DecoderConfig
    transformer: ClassVar[type[Transformer]]

    def setup(self) -> None:
        self.model = self.with_same_fields(self.transformer)
        self.decoder = Unembed(self.config.vocab_size, self.dtype, _init(self.config))

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        logits_to_keep: int | ArrayLike = 0,
        **inputs: Any,
    ) -> LogitsOutput:
        """Takes the transformer's arguments, and these.

        Args:
            labels: [batch, time], usually `input_ids`: they are shifted here. -100 does not count,
                nor does padding, nor the first token of a text.
            logits_to_keep: how many of the last positions get logits, where 0 is all; or which, as
                indices [kept] or [batch, kept]. Only these positions count for the loss.
        """
        encoded = self.model(input_ids, attention_mask, **inputs)
        hidden = encoded.last_hidden_state
        logits = self.predict(_kept(hidden, logits_to_keep))
        loss = None
        if labels is not None:
            shape, mask = hidden.shape[:2], own_columns(attention_mask, hidden)
            segments = number_segments(mask, inputs.get("segment_ids"))
            targets = next_token_labels(labels, jnp.ones(shape) if segments is None else segments)
            loss = cross_entropy(logits, _kept(targets, logits_to_keep))
        return LogitsOutput.of(encoded, logits, loss)


class LastTokenClassifier(heads.SequenceClassifier):
    """Reads each text at its last token that is not `pad_token_id`, as transformers does."""

    config: DecoderConfig
    transformer: ClassVar[type[Transformer]]

    def setup(self) -> None:
        self.model = self.with_same_fields(self.transformer)
        self.dropout = nn.Dropout(0.0)
        self.classifier = Dense((self.config.num_labels,), jnp.float32, _init(self.config))

    def pooled(self, hidden: jax.Array, input_ids: ArrayLike | None, *texts: Any) -> jax.Array:
        if input_ids is None or self.config.pad_token_id is None:
            return pool(hidden, "last", *texts)
        mask, *packing = texts
        readable = jnp.asarray(input_ids) != self.config.pad_token_id
        readable &= True if mask is None else jnp.asarray(mask) != 0
        found = pool(jnp.ones_like(hidden[..., :1]), "last", readable, *packing) > 0
        last = pool(hidden, "last", readable, *packing)
        return jnp.where(found, last, pool(hidden, "cls", *texts))


class EachTokenClassifier(heads.TokenClassifier):
    """Gives logits for each token, from its own final state."""

    config: DecoderConfig
    transformer: ClassVar[type[Transformer]]

    def setup(self) -> None:
        self.model = self.with_same_fields(self.transformer)
        config = self.config
        self.dropout = nn.Dropout(config.classifier_dropout)
        use_bias = config.token_classification_bias
        self.classifier = Dense((config.num_labels,), jnp.float32, _init(self.config), use_bias)


def _kept(per_token: jax.Array, kept: int | ArrayLike) -> jax.Array:
    if isinstance(kept, int):
        if kept < 0:
            raise UserError(f"logits_to_keep must not be negative, but is {kept}.")
        return per_token[:, -kept:]
    indices, batch = jnp.asarray(kept), len(per_token)
    is_shaped = indices.ndim == 1 or (indices.ndim == 2 and len(indices) == batch)
    if not (is_shaped and jnp.issubdtype(indices.dtype, jnp.integer)):
        raise UserError(
            f"logits_to_keep is a count, or indices [kept] or [{batch}, kept], "
            f"not {jax.typeof(indices)}."
        )
    indices = jnp.broadcast_to(indices, (batch, indices.shape[-1]))
    return jax.vmap(lambda row, at: row.at[at].get(mode="fill"))(per_token, indices)
