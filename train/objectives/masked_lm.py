"""Masked language modelling with mixed mask ratios, each with a head of its own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.errors import UserError
from flaxmodels.configs.run import ObjectiveConfig, RunConfig
from flaxmodels.models import Model, init_params, param_shapes
from flaxmodels.models.losses import IGNORED
from flaxmodels.sharding import constrain
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.data.rows import Row
from flaxmodels.train.flops import matmul_flops, transformer_flops
from flaxmodels.train.objectives.base import (
    AUXILIARY,
    Batch,
    Params,
    SpecialTokens,
    Terms,
    TextObjective,
    exported,
    for_compute,
)
from flaxmodels.train.objectives.vocabulary_loss import cross_entropy_sum, predict


class MaskedRow(NamedTuple):
    """A row with masks in it, the term that it counts for, and what was masked where."""

    row: Row
    term: str
    positions: np.ndarray
    labels: np.ndarray


class MaskedLM(TextObjective):
    """A batch has `input_ids` and `segment_ids` [rows, time].

    For each term, such as `mask_5`, it has `positions/TERM` and `labels/TERM` [groups, capacity].
    Positions count through all the rows of a group.
    """

    head = "masked-lm"

    @classmethod
    def fitted(
        cls, config: RunConfig, model: ModelConfig, tokenizer: Tokenizer, records: Sequence[Any]
    ) -> ModelConfig:
        if tokenizer.mask_token_id is None:
            raise UserError("The tokenizer needs a mask_token, and a bos_token or cls_token.")
        return model

    def __init__(self, config: ObjectiveConfig, model: Model, special: SpecialTokens) -> None:
        self.model, self._mask_id = model, special.mask_id
        self._ratios = {f"mask_{100 * ratio:g}": ratio for ratio in config.mask_ratios}
        shares = config.row_shares if len(self._ratios) > 1 else (1,)
        self._cycle = np.repeat(list(self._ratios), shares).tolist()
        self.coefficients = {
            term: share / sum(shares) for term, share in zip(self._ratios, shares, strict=True)
        }
        self._maskable = ~np.isin(np.arange(model.config.vocab_size), special.ids)

    def init(self, key: jax.Array, loaded: Params | None) -> Params:
        def draw(index: int) -> Params:
            return dict(loaded or init_params(self.model, jax.random.fold_in(key, index)))

        terms = enumerate(self._ratios)
        heads = {term: _head(draw(index)) for index, term in terms if index}
        return draw(0) | ({AUXILIARY: heads} if heads else {})

    def example(self, row: Row, index: int, rng: np.random.Generator) -> MaskedRow:
        term = self._cycle[index % len(self._cycle)]
        candidates = np.flatnonzero(self._maskable[row.input_ids] & (row.segment_ids != 0))
        # Rounding at random keeps the ratio exact on average, and never exceeds the ceiling.
        exact = self._ratios[term] * len(candidates)
        count = math.floor(exact) + (rng.random() < exact % 1)
        positions = candidates[np.sort(np.argsort(rng.random(len(candidates)))[:count])]
        masked = row.input_ids.copy()
        masked[positions] = self._mask_id
        return MaskedRow(Row(masked, row.segment_ids), term, positions, row.input_ids[positions])

    def collate(self, examples: Sequence[MaskedRow]) -> Batch:
        input_ids, segment_ids = map(np.stack, zip(*(each.row for each in examples), strict=True))
        batch = {"input_ids": input_ids, "segment_ids": segment_ids}
        rows, length = input_ids.shape
        for term in self._ratios:
            capacity = self._most_rows(term, rows) * math.ceil(self._ratios[term] * length)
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

    def weights(self, batch: Batch) -> Terms:
        return {term: (batch[f"labels/{term}"] != IGNORED).sum() for term in self._ratios}

    def sums(self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None) -> Terms:
        params = for_compute(params, self.model.dtype)
        hidden = self.model.apply(
            {"params": exported(params)},
            batch["input_ids"],
            segment_ids=batch["segment_ids"],
            deterministic=key is None,
            rngs=None if key is None else {"dropout": key},
            method="encode",
        ).last_hidden_state  # type: ignore[union-attr]
        heads = params.get(AUXILIARY, {})
        return {
            term: self._term(exported(params) | heads.get(term, {}), hidden, batch, term)
            for term in self._ratios
        }

    def _term(self, params: Params, hidden: jax.Array, batch: Batch, term: str) -> jax.Array:
        positions = batch[f"positions/{term}"]
        groups = hidden.reshape(len(positions), -1, hidden.shape[-1])
        picked = jax.vmap(lambda x, at: x.at[at].get(mode="promise_in_bounds"))(groups, positions)
        picked = constrain(picked, "batch", None, None)
        return cross_entropy_sum(predict(self.model, params, picked), batch[f"labels/{term}"])

    def flops_per_token(self, length: int) -> float:
        config, shapes = self.model.config, param_shapes(self.model)
        head = matmul_flops(shapes["head"]) + 6 * config.vocab_size * config.hidden_size
        masked = sum(self.coefficients[term] * ratio for term, ratio in self._ratios.items())
        return transformer_flops(config, shapes["model"], length) + masked * head


def _head(params: Params) -> Params:
    return {name: params[name] for name in ("head", "decoder") if name in params}
