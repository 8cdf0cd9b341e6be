"""What masked and causal language modelling share: the loss over the vocabulary, and a teacher."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.objectives import LanguageModelConfig
from flaxmodels.configs.run import RunConfig
from flaxmodels.models import Model
from flaxmodels.models.losses import IGNORED
from flaxmodels.train.flops import language_model_flops
from flaxmodels.train.frozen import Frozen
from flaxmodels.train.objectives import teachers
from flaxmodels.train.objectives.base import (
    AUXILIARY,
    Batch,
    Params,
    Terms,
    TextObjective,
    exported,
    for_compute,
)
from flaxmodels.train.objectives.vocabulary_loss import TeacherTargets, loss_sums, predict

if TYPE_CHECKING:
    from flaxmodels.tokenizer import Tokenizer

TEACHER = "teacher"
_PARTS = ("cross_entropy", "divergence")


class LanguageModel(TextObjective):
    """A batch has `input_ids` and `segment_ids` [rows, time], and `labels/TERM` [groups, targets].

    A teacher takes part in the first term, whose head is the exported one.

    Attributes:
        target_shares: for each term, the share of its rows' tokens that are targets.
    """

    settings_class = LanguageModelConfig
    settings: LanguageModelConfig
    target_shares: dict[str, float]

    def __init__(
        self, settings: LanguageModelConfig, model: Model, teacher: ModelConfig | None = None
    ) -> None:
        """`teacher` is the teacher's config, where the run has kept it. By default it is read."""
        self.model, self.settings = model, settings
        self.teacher = (
            teachers.frozen(settings.teacher, model, teacher) if settings.teacher else None
        )

    @classmethod
    def fitted(
        cls, config: RunConfig, model: ModelConfig, tokenizer: "Tokenizer", records: Sequence[Any]
    ) -> ModelConfig:
        model = super().fitted(config, model, tokenizer, records)
        if not config.teacher:
            return model
        return teachers.fitted_student(config, model, tokenizer, cls.head)

    @abc.abstractmethod
    def at_targets(self, hidden: jax.Array, batch: Batch, term: str) -> jax.Array:
        """Returns `hidden` at the targets that `batch` has for `term`: [groups, targets, width]."""

    def teachers_batch(self, batch: Batch) -> Batch:
        """Returns the part of `batch` that the teacher reads."""
        return batch

    @property
    def first_term(self) -> str:
        """Names the term whose head is exported."""
        return next(iter(self.coefficients))

    def frozen_models(self) -> dict[str, Frozen]:
        return {TEACHER: self.teacher} if self.teacher else {}

    def weights(self, batch: Batch) -> Terms:
        counts = {term: (batch[f"labels/{term}"] != IGNORED).sum() for term in self.coefficients}
        return counts | dict.fromkeys(_PARTS if self.teacher else (), counts[self.first_term])

    def sums(self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None) -> Terms:
        taught = (
            {self.first_term: self._teacher_targets(frozen[TEACHER], batch)} if self.teacher else {}
        )
        params = for_compute(params, self.model.dtype)
        hidden, sums = self.hidden(params, batch, key), {}
        for term in self.coefficients:
            own = exported(params) | params.get(AUXILIARY, {}).get(term, {})
            prediction = predict(self.model, own, self.at_targets(hidden, batch, term))
            losses = loss_sums(prediction, batch[f"labels/{term}"], taught.get(term))
            sums[term] = losses.total
            if term in taught:
                sums |= {name: getattr(losses, name) for name in _PARTS}
        return sums

    def scores(
        self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None
    ) -> tuple[Terms, Batch]:
        """The held-out loss is against the text, so that it compares with any other run's."""
        sums = self.sums(params, frozen, batch, key)
        return sums | ({self.first_term: sums["cross_entropy"]} if self.teacher else {}), {}

    def flops_per_token(self, length: int) -> float:
        """A teacher adds a forward pass over the first term's rows."""
        rows, targets = self.coefficients, self.target_shares
        flops = language_model_flops(self.model, length, sum(rows[t] * targets[t] for t in rows))
        if self.teacher:
            taught = language_model_flops(self.teacher.model, length, targets[self.first_term])
            flops += rows[self.first_term] * taught / 3
        return flops

    def _teacher_targets(self, params: Params, batch: Batch) -> TeacherTargets:
        assert self.teacher is not None
        model, batch = self.teacher.model, self.teachers_batch(batch)
        params = for_compute(params, model.dtype)
        encoded: Any = model.apply(
            {"params": params},
            batch["input_ids"],
            segment_ids=batch["segment_ids"],
            method="encode",
        )
        hidden = self.at_targets(encoded.last_hidden_state, batch, self.first_term)
        settings = self.settings
        return TeacherTargets(
            predict(model, params, hidden), settings.teacher_temperature, settings.teacher_share
        )
