"""Supervised fine-tuning: the next-token loss on the assistant's replies."""

from collections.abc import Sequence
from typing import Any

import jax

from flaxmodels import readers
from flaxmodels.models.losses import IGNORED
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.objectives.base import Batch, Params, Terms
from flaxmodels.train.objectives.records import Example
from flaxmodels.train.objectives.replies import Dialogue, ReplyObjective
from flaxmodels.train.objectives.vocabulary_loss import by_shard, cross_entropy_sum


class SFT(ReplyObjective):
    read = staticmethod(readers.read_conversations)
    coefficients = {"reply": 1.0}  # noqa: RUF012

    def examples(self, records: Sequence[Any], tokenizer: Tokenizer) -> list[Example]:
        dialogues = [
            Dialogue(x.messages, x.prompt_turns, x.prompt is not None, x.place) for x in records
        ]
        marked = filter(None, self.marked(dialogues, tokenizer))
        return [Example([ids], per_token={"labels": labels}) for ids, labels in marked]

    def weights(self, batch: Batch) -> Terms:
        return {"reply": (batch["labels"] != IGNORED).sum()}

    def scores(
        self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None
    ) -> tuple[Terms, Batch]:
        prediction = self.prediction(params, batch, key)
        return {"reply": cross_entropy_sum(prediction, by_shard(batch["labels"]))}, {}
