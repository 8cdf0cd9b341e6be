"""What models return: pytrees with transformers' field names."""

import dataclasses
from typing import Any, Self

import jax
from flax import struct

from flaxmodels.layers.cache import KVCache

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
    past_key_values: KVCache | None = dataclasses.field(default=None, kw_only=True)
    hidden_states: PerLayer | None = None
    attentions: PerLayer | None = None


@struct.dataclass
class LogitsOutput(ModelOutput):
    """Stands for transformers' outputs of language models and of classifiers alike."""

    loss: jax.Array | None
    logits: jax.Array
    past_key_values: KVCache | None = dataclasses.field(default=None, kw_only=True)
    hidden_states: PerLayer | None = None
    attentions: PerLayer | None = None

    @classmethod
    def of(cls, encoded: BaseModelOutput, logits: jax.Array, loss: jax.Array | None) -> Self:
        """Returns a head's results, with all else that the transformer returned."""
        names = "past_key_values", "hidden_states", "attentions"
        return cls(loss, logits, **{name: encoded[name] for name in names})


@struct.dataclass
class QuestionAnsweringModelOutput(ModelOutput):
    loss: jax.Array | None
    start_logits: jax.Array
    end_logits: jax.Array
    hidden_states: PerLayer | None = None
    attentions: PerLayer | None = None
