"""The task heads, written once over any family's transformer.

Each takes the transformer's arguments (see `Transformer.__call__`) and its own targets, and returns
float32 logits. A family sets up `model`, and then `decoder`, or `dropout` and `classifier`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flaxmodels.errors import UserError
from flaxmodels.layers.segments import number_segments, pool
from flaxmodels.models.inputs import own_columns
from flaxmodels.models.losses import cross_entropy, position_loss, sequence_loss
from flaxmodels.models.outputs import BaseModelOutput, LogitsOutput, QuestionAnsweringModelOutput
from flaxmodels.models.transformer import Model


class TaskModel(Model):
    """A transformer with a head. Each half also runs alone, by `apply(..., method=NAME)`."""

    def encode(self, *args: Any, **inputs: Any) -> BaseModelOutput:
        """Returns the transformer's output, without the head."""
        return self.model(*args, **inputs)

    def transform(self, hidden: jax.Array) -> jax.Array:
        """Applies the `head`, if a family has one before the last projection."""
        return self.head(hidden) if hasattr(self, "head") else hidden

    def predict(self, hidden: jax.Array, deterministic: bool = True) -> jax.Array:
        """Returns logits [..., classes] for any gathering of final hidden states [..., hidden]."""
        return self.classifier(self.dropout(self.transform(hidden), deterministic))

    def _token_logits(
        self, input_ids: ArrayLike | None, attention_mask: ArrayLike | None, inputs: dict[str, Any]
    ) -> tuple[BaseModelOutput, jax.Array, jax.Array]:
        """Returns the transformer's output, and every token's logits and segment id."""
        encoded = self.model(input_ids, attention_mask, **inputs)
        logits = self.predict(encoded.last_hidden_state, inputs.get("deterministic", True))
        segments = number_segments(own_columns(attention_mask, logits), inputs.get("segment_ids"))
        return encoded, logits, jnp.ones(logits.shape[:2], int) if segments is None else segments


class TokenClassifier(TaskModel):
    """Gives logits [batch, time, classes]. `labels` [batch, time] are -100 where none counts."""

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        **inputs: Any,
    ) -> LogitsOutput:
        encoded, logits, segments = self._token_logits(input_ids, attention_mask, inputs)
        loss = None if labels is None else cross_entropy(logits, labels, segments > 0)
        return LogitsOutput.of(encoded, logits, loss)


class VocabularyHead(TaskModel):
    """Predicts tokens, through the embedding if it is tied and under any soft-cap."""

    def predict(self, hidden: jax.Array, deterministic: bool = True) -> jax.Array:
        tied = self.model.embed_tokens.embedding if self.config.tie_word_embeddings else None
        logits = self.decoder(self.transform(hidden), tied)
        cap = self.config.final_logit_softcapping
        return logits if cap is None else cap * jnp.tanh(logits / cap)


class MaskedLM(VocabularyHead):
    """Gives logits [batch, time, vocab], and takes `labels` as a token classifier does."""

    __call__ = TokenClassifier.__call__


class SequenceClassifier(TaskModel):
    """Gives logits [batch, labels], or with `segment_ids` [batch, num_segments, labels]."""

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        num_segments: int | None = None,
        **inputs: Any,
    ) -> LogitsOutput:
        encoded = self.model(input_ids, attention_mask, **inputs)
        hidden = encoded.last_hidden_state
        texts = own_columns(attention_mask, hidden), inputs.get("segment_ids"), num_segments
        pooled = self.pooled(hidden, input_ids, *texts)
        logits = self.predict(pooled, inputs.get("deterministic", True))
        loss = None
        if labels is not None:
            real = pool(jnp.ones_like(hidden[..., :1]), "cls", *texts)[..., 0] > 0
            loss = sequence_loss(logits, labels, real, self.config.problem_type)
        return LogitsOutput.of(encoded, logits, loss)

    def pooled(self, hidden: jax.Array, input_ids: ArrayLike | None, *texts: Any) -> jax.Array:
        """Returns the vector that the head reads of each text. `texts` are `pool`'s arguments."""
        return pool(hidden, self.config.classifier_pooling, *texts)


class SpanExtractor(TaskModel):
    """Gives start and end logits [batch, time]. For the targets, see `position_loss`."""

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        start_positions: ArrayLike | None = None,
        end_positions: ArrayLike | None = None,
        **inputs: Any,
    ) -> QuestionAnsweringModelOutput:
        if (start_positions is None) != (end_positions is None):
            raise UserError("Give both start_positions and end_positions, or neither.")
        encoded, logits, segments = self._token_logits(input_ids, attention_mask, inputs)
        start, end = logits[..., 0], logits[..., 1]
        loss = None
        if start_positions is not None and end_positions is not None:
            packed = inputs.get("segment_ids") is not None
            start_loss = position_loss(start, start_positions, segments, packed)
            loss = (start_loss + position_loss(end, end_positions, segments, packed)) / 2
        return QuestionAnsweringModelOutput(
            loss, start, end, encoded.hidden_states, encoded.attentions
        )
