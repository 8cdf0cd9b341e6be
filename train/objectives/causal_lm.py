"""Causal language modelling on packed documents."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.objectives import LanguageModelConfig
from flaxmodels.models import Model
from flaxmodels.models.losses import IGNORED
from flaxmodels.train.data.rows import Row
from flaxmodels.train.objectives.base import Batch, SpecialTokens
from flaxmodels.train.objectives.language_model import LanguageModel

_TERM = "next_token"


class LabeledRow(NamedTuple):
    """A row, and the token to predict at each of its places."""

    row: Row
    labels: np.ndarray


class CausalLM(LanguageModel):
    """Each token predicts the next one of its own document, and a document's last predicts EOS."""

    head = "causal-lm"

    def __init__(
        self,
        settings: LanguageModelConfig,
        model: Model,
        special: SpecialTokens,
        teacher: ModelConfig | None = None,
    ) -> None:
        super().__init__(settings, model, teacher)
        self.coefficients, self.target_shares = {_TERM: 1.0}, {_TERM: 1.0}
        ends = model.config.eos_token_id
        self._eos_id = next(iter(ends), None) if isinstance(ends, tuple) else ends

    def example(self, row: Row, index: int, rng: np.random.Generator) -> LabeledRow:
        ids, segments = row
        following = np.pad(segments[1:], (0, 1))
        real = segments != 0
        labels = np.where(real & (following == segments), np.roll(ids, -1), IGNORED)
        if self._eos_id is not None:
            # Only another's start shows that a document has ended, and was not cut by the row.
            ends = real & (following != segments) & (following != 0)
            labels[ends & (ids != self._eos_id)] = self._eos_id
        return LabeledRow(row, labels.astype(np.int32))

    def collate(self, examples: Sequence[LabeledRow]) -> Batch:
        input_ids, segment_ids = map(np.stack, zip(*(each.row for each in examples), strict=True))
        labels = np.concatenate([each.labels for each in examples])[None]
        return {"input_ids": input_ids, "segment_ids": segment_ids, f"labels/{_TERM}": labels}

    def at_targets(self, hidden: jax.Array, batch: Batch, term: str) -> jax.Array:
        return hidden.reshape(*batch[f"labels/{term}"].shape, -1)
