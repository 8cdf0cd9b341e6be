"""What tuning a decoder on replies takes: finding them among the tokens, and scoring them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from flaxmodels.configs.errors import UserError
from flaxmodels.convert.folders import GENERATION_CONFIG, json_bytes
from flaxmodels.generation.prompts import end_of_turn_ids
from flaxmodels.models.losses import IGNORED
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.objectives.base import Batch, Params, for_compute
from flaxmodels.train.objectives.records import RecordObjective
from flaxmodels.train.objectives.vocabulary_loss import Prediction, by_shard, predict

Messages = Sequence[Mapping[str, Any]]


class Dialogue(NamedTuple):
    """Messages, of which the assistant's from `first` on are learnt. `plain` ones were strings."""

    messages: Messages
    first: int
    plain: bool
    place: str


class Marked(NamedTuple):
    """A text's ids, and at each the next id if that is a part of a reply, or else IGNORED."""

    ids: np.ndarray
    labels: np.ndarray


class ReplyObjective(RecordObjective):
    """A reply runs from the end of its generation prompt through whatever closes its turn."""

    head = "causal-lm"

    def marked(self, dialogues: Sequence[Dialogue], tokenizer: Tokenizer) -> list[Marked | None]:
        """Each dialogue, cut to `data.length`; None where that leaves no reply."""
        texts = [self._texts(each, tokenizer) for each in dialogues]
        encoded: dict[str, Any] = {}
        for is_chat in (False, True):
            own = list({text for kind, parts in texts if kind == is_chat for text in parts})
            # A template writes its special tokens itself.
            rows = tokenizer.encode_batch(
                own, add_special_tokens=not is_chat, split_special_tokens=False
            )
            encoded |= zip(own, map(np.array, rows), strict=True)
        return [self._mark(*(encoded[text] for text in parts)) for _, parts in texts]

    def prediction(self, params: Params, batch: Batch, key: jax.Array | None) -> Prediction:
        hidden = by_shard(self.hidden(params, batch, key))
        return predict(self.model, for_compute(params, self.model.dtype), hidden)

    def export_files(self, tokenizer: Tokenizer) -> dict[str, bytes]:
        """A base model that has learnt a chat template must also stop where a turn ends."""
        settings = json.loads(self.files.get(GENERATION_CONFIG, b"{}"))
        known = settings.get("eos_token_id", self.model.config.eos_token_id)
        stops = np.ravel([] if known is None else known).tolist()
        if not (closing := [x for x in end_of_turn_ids(tokenizer) if x not in stops]):
            return {}
        settings.pop("_from_model_config", None)
        return {GENERATION_CONFIG: json_bytes(settings | {"eos_token_id": stops + closing})}

    def _texts(self, dialogue: Dialogue, tokenizer: Tokenizer) -> tuple[bool, list[str]]:
        """Whether it is a chat; its whole text, and the text up to each reply's start and end."""
        messages, first, plain, place = dialogue
        if plain and not (tokenizer.chat_template and self.config.objective.chat):
            prompt, reply = (each["content"] for each in messages)
            end = tokenizer.eos_token or ""
            whole = prompt + reply.removesuffix(end) + end
            return False, [whole, prompt, whole]
        if not tokenizer.chat_template:
            raise UserError(
                f"{place} holds messages, but the tokenizer has no chat template. Set tokenizer "
                "to that of the model's instruction-tuned version."
            )

        def text(count: int, prompting: bool = False) -> str:
            try:
                return tokenizer.apply_chat_template(
                    messages[:count], tokenize=False, add_generation_prompt=prompting
                )
            except UserError as error:
                raise UserError(f"{place}: {error}") from error

        replies = [i for i in range(max(first, 1), len(messages)) if _is_reply(messages[i])]
        if not replies:
            raise UserError(f"{place} has no reply of the assistant's to learn.")
        edges = [(text(index, prompting=True), text(index + 1)) for index in replies]
        whole = edges[-1][1]
        if not all(whole.startswith(before.rstrip()) for before, _ in edges):
            raise UserError(
                f"{place}: the chat template rewrites earlier turns, which hides the replies."
            )
        return True, [whole, *itertools.chain(*edges)]

    def _mark(self, ids: np.ndarray, *edges: np.ndarray) -> Marked | None:
        # Tokens can merge across an edge, and a merged one counts for the reply.
        places = [_shared_length(ids, edge) for edge in edges]
        kept = ids[: self.config.data.length]
        labels = np.full(len(kept), IGNORED)
        for start, stop in zip(places[::2], places[1::2], strict=True):
            labels[start:stop] = kept[start:stop]
        if (labels[1:] == IGNORED).all():
            self.notices["are left out, since no reply starts within data.length"] += 1
            return None
        self.notices["are cut to data.length"] += len(kept) < len(ids)
        # The last token is only ever a label.
        return Marked(kept[:-1], labels[1:])


def _is_reply(message: Mapping[str, Any]) -> bool:
    return message["role"] in ("assistant", "model")


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
