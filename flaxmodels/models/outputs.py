"""What models return: pytrees with transformers' field names."""

import dataclasses
from typing import Any

import jax
from flax import struct

PerLayer = tuple[jax.Array, ...]


class ModelOutput:
    """As in transformers, `output["logits"]` reads a field and `output[0]` the first one set."""

    def to_tuple(self) -> tuple[Any, ...]:
        values = (getattr(self, field.name) for field in dataclasses.fields(self))  # type: ignore[arg-type]
        return tuple(value for value in values if value is not None)

    def __getitem__(self, key: str | int | slice) -> Any:
        return getattr(self, key) if isinstance(key, str) else self.to_tuple()[key]


@struct.dataclass
class BaseModelOutput(ModelOutput):
    last_hidden_state: jax.Array
    hidden_states: PerLayer | None = None
    attentions: PerLayer | None = None


@struct.dataclass
class LogitsOutput(ModelOutput):
    """Stands for MaskedLMOutput, SequenceClassifierOutput and TokenClassifierOutput alike."""

    loss: jax.Array | None
    logits: jax.Array
    hidden_states: PerLayer | None = None
    attentions: PerLayer | None = None


@struct.dataclass
class QuestionAnsweringModelOutput(ModelOutput):
    loss: jax.Array | None
    start_logits: jax.Array
    end_logits: jax.Array
    hidden_states: PerLayer | None = None
    attentions: PerLayer | None = None
