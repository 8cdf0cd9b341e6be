"""Batches of random ids, and their shapes, for sizing and timing a step without data."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from flaxmodels.configs.run import RunConfig
from flaxmodels.errors import UserError
from flaxmodels.train.data.layout import Batch, BatchLayout
from flaxmodels.train.data.rows import Row
from flaxmodels.train.objectives.base import Objective, TextObjective


def random_batch(config: RunConfig, objective: Objective, layout: BatchLayout) -> Batch:
    """Returns a batch for `objective` on the devices of `layout`, with one document in each row."""
    on_text = _on_text(config, objective)
    return layout.assemble(_examples(config, on_text, layout.local_rows()), on_text.collate)


def abstract_batch(config: RunConfig, objective: Objective, layout: BatchLayout) -> Batch:
    """Returns the shapes of `random_batch`, which need no devices."""
    on_text = _on_text(config, objective)
    return layout.abstract(on_text.collate(_examples(config, on_text, range(layout.rows))))


def _on_text(config: RunConfig, objective: Objective) -> TextObjective:
    if not isinstance(objective, TextObjective):
        raise UserError(
            f"The batches of {config.objective.name} take their shapes from its records, "
            "so it cannot be sized without them."
        )
    return objective


def _examples(config: RunConfig, objective: TextObjective, indices: Iterable[int]) -> list[Any]:
    length, vocab_size = config.data.length, objective.model.config.vocab_size

    def example(index: int) -> Any:
        rng = np.random.default_rng((0, index))
        ids = rng.integers(vocab_size, size=length, dtype=np.int32)
        return objective.example(Row(ids, np.ones_like(ids)), index, rng)

    return [example(index) for index in indices]
