"""Supervised fine-tuning: the next-token loss on the assistant's replies."""

import jax

from flaxmodels import readers
from flaxmodels.models.losses import IGNORED
from flaxmodels.train.objectives.base import Batch, Params, Terms
from flaxmodels.train.objectives.replies import Dialogue, ReplyObjective
from flaxmodels.train.objectives.vocabulary_loss import cross_entropy_sum


class SFT(ReplyObjective):
    """Learns the replies of conversations, as a mean over their tokens."""

    read = staticmethod(readers.read_conversations)
    coefficients = {"reply": 1.0}  # noqa: RUF012

    def dialogues(self, record: readers.Conversation) -> list[Dialogue]:
        plain = record.prompt is not None
        return [
            Dialogue(record.messages, record.prompt_turns, plain, record.place, tools=record.tools)
        ]

    def weights(self, batch: Batch) -> Terms:
        return {"reply": (batch["labels"] != IGNORED).sum()}

    def scores(
        self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None
    ) -> tuple[Terms, Batch]:
        return {"reply": self.on_replies(cross_entropy_sum, params, batch, key)}, {}
