"""Masked language modelling with mixed mask ratios, each with a head of its own."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.objectives import MaskedLMConfig
from flaxmodels.configs.run import RunConfig
from flaxmodels.errors import UserError
from flaxmodels.models import Model, init_params
from flaxmodels.models.losses import IGNORED
from flaxmodels.sharding import constrain
from flaxmodels.train.data.rows import Row
from flaxmodels.train.objectives.base import AUXILIARY, Batch, Params, SpecialTokens
from flaxmodels.train.objectives.language_model import TEACHER, LanguageModel

if TYPE_CHECKING:
    from flaxmodels.tokenizer import Tokenizer


class MaskedRow(NamedTuple):
    """A row with masks in it, the term that it counts for, and what was masked where."""

    row: Row
    term: str
    positions: np.ndarray
    labels: np.ndarray


class MaskedLM(LanguageModel):
    """For each term, such as `mask_5`, a batch has `positions/TERM` beside its `labels/TERM`.

    Positions count through all the rows of a group. A teacher reads only the rows of the lowest
    ratio, which the batch holds again under `teacher/`.
    """

    settings_class = MaskedLMConfig
    settings: MaskedLMConfig
    head = "masked-lm"

    @classmethod
    def fitted(
        cls, config: RunConfig, model: ModelConfig, tokenizer: "Tokenizer", records: Sequence[Any]
    ) -> ModelConfig:
        if tokenizer.mask_token_id is None:
            raise UserError("mlm needs a tokenizer with a mask_token.")
        return super().fitted(config, model, tokenizer, records)

    def __init__(
        self,
        settings: MaskedLMConfig,
        model: Model,
        special: SpecialTokens,
        teacher: ModelConfig | None = None,
    ) -> None:
        super().__init__(settings, model, teacher)
        self._mask_id = special.mask_id
        self.target_shares = {f"mask_{100 * ratio:g}": ratio for ratio in settings.mask_ratios}
        terms = list(self.target_shares)
        shares = settings.row_shares if len(terms) > 1 else (1,)
        self._cycle = np.repeat(terms, shares).tolist()
        self.coefficients = {
            term: share / sum(shares) for term, share in zip(terms, shares, strict=True)
        }
        self._maskable = ~np.isin(np.arange(model.config.vocab_size), special.ids)

    def init(self, key: jax.Array, loaded: Params | None) -> Params:
        def draw(index: int) -> Params:
            return dict(loaded or init_params(self.model, jax.random.fold_in(key, index)))

        terms = enumerate(self.coefficients)
        heads = {term: _head(draw(index)) for index, term in terms if index}
        return draw(0) | ({AUXILIARY: heads} if heads else {})

    def example(self, row: Row, index: int, rng: np.random.Generator) -> MaskedRow:
        term = self._cycle[index % len(self._cycle)]
        candidates = np.flatnonzero(self._maskable[row.input_ids] & (row.segment_ids != 0))
        # Rounding at random keeps the ratio exact on average, and never exceeds the ceiling.
        exact = self.target_shares[term] * len(candidates)
        count = math.floor(exact) + (rng.random() < exact % 1)
        positions = candidates[np.sort(np.argsort(rng.random(len(candidates)))[:count])]
        masked = row.input_ids.copy()
        masked[positions] = self._mask_id
        return MaskedRow(Row(masked, row.segment_ids), term, positions, row.input_ids[positions])

    def collate(self, examples: Sequence[MaskedRow]) -> Batch:
        shape = len(examples), len(examples[0].row.input_ids)
        most_rows = {term: self._most_rows(term, len(examples)) for term in self.coefficients}
        batch = self._arrays(examples, shape, most_rows)
        if self.teacher:
            term, rows = self.first_term, most_rows[self.first_term]
            taught = [each for each in examples if each.term == term]
            arrays = self._arrays(taught, (rows, shape[1]), {term: rows})
            del arrays[f"labels/{term}"]  # They come in the same order as the student's.
            batch |= {f"{TEACHER}/{name}": array for name, array in arrays.items()}
        return batch

    def teachers_batch(self, batch: Batch) -> Batch:
        prefix = f"{TEACHER}/"
        return {
            name.removeprefix(prefix): x for name, x in batch.items() if name.startswith(prefix)
        }

    def at_targets(self, hidden: jax.Array, batch: Batch, term: str) -> jax.Array:
        positions = batch[f"positions/{term}"]
        groups = hidden.reshape(len(positions), -1, hidden.shape[-1])
        picked = jax.vmap(lambda x, at: x.at[at].get(mode="promise_in_bounds"))(groups, positions)
        return constrain(picked, "batch", None, None)

    def _arrays(
        self, examples: Sequence[MaskedRow], shape: tuple[int, int], most_rows: dict[str, int]
    ) -> Batch:
        """Rows of `shape`, the spare ones padding, with slots for each term's `most_rows`."""
        length = shape[1]
        input_ids, segment_ids = np.zeros((2, *shape), np.int32)
        for number, each in enumerate(examples):
            input_ids[number], segment_ids[number] = each.row
        batch = {"input_ids": input_ids, "segment_ids": segment_ids}
        for term, rows in most_rows.items():
            capacity = rows * math.ceil(self.target_shares[term] * length)
            # Spare slots read different tokens: gradients that meet in one place are slow to add.
            positions = np.arange(capacity, dtype=np.int32)
            labels = np.full(capacity, IGNORED, np.int32)
            filled = 0
            for number, each in enumerate(examples):
                if each.term == term:
                    slots = slice(filled, filled := filled + len(each.labels))
                    positions[slots], labels[slots] = number * length + each.positions, each.labels
            batch[f"positions/{term}"], batch[f"labels/{term}"] = positions[None], labels[None]
        return batch

    def _most_rows(self, term: str, rows: int) -> int:
        """How many of any `rows` consecutive rows can count for `term`."""
        cycles, rest = divmod(rows, len(self._cycle))
        share = self._cycle.count(term)
        return cycles * share + min(rest, share)


def _head(params: Params) -> Params:
    return {name: params[name] for name in ("head", "decoder") if name in params}
