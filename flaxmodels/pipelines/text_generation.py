"""The text-generation pipeline: it continues texts, and replies to chats."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from flaxmodels.configs.errors import UserError
from flaxmodels.generation import api
from flaxmodels.generation.prompts import Message, chat_ids, is_reply, text_ids
from flaxmodels.generation.settings import SETTINGS
from flaxmodels.loading import LoadedModel
from flaxmodels.pipelines.base import Pipeline
from flaxmodels.pipelines.progress import progress_bar

Prompt = str | Sequence[Message]


class TextGenerationPipeline(Pipeline):
    """A prompt is a text, or a list of {"role", "content"} messages."""

    head = "causal-lm"
    more_keywords = SETTINGS

    def __init__(self, model: LoadedModel, batch_tokens: int | None = None) -> None:
        if batch_tokens is not None:
            raise UserError("Generation batches by rows: pass batch_size, not batch_tokens.")
        super().__init__(model)

    def __call__(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> list[Any]:
        """For one prompt, a list of {"generated_text": ...}; for several, a list of such lists.

        The options are those of `stream`.
        """
        if isinstance(prompts, str) or _is_chat(prompts):
            return next(self.stream([prompts], **options))  # type: ignore[list-item]
        return list(self.stream(prompts, **options))  # type: ignore[arg-type]

    def stream(
        self,
        prompts: Iterable[Prompt],
        *,
        return_full_text: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        batch_size: int | None = None,
        progress: bool | None = None,
        **given: Any,
    ) -> Iterator[list[dict[str, Any]]]:
        """Each prompt's `num_return_sequences` results, in order.

        Args:
            prompts: any number of them. A chat that ends with a reply has that reply continued.
            return_full_text: whether a result is the prompt with what follows, or only the latter.
            tools: JSON schemas, for the chat template.
            chat_template: in place of the tokenizer's.
            batch_size: rows that run together; by default what suits the platform and the cache.
            progress: shows a bar; by default only for a long job in a terminal.
            **given: the fields of `GenerationConfig`.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise UserError(f"Expected prompts, such as a list, not a {type(prompts).__name__}.")
        total = len(prompts) if isinstance(prompts, Sized) else None
        settings = functools.cache(
            lambda chat: api.text_settings(self.model, chat, chat_template, **given)
        )
        count = settings(False).num_return_sequences
        prompts, ahead = itertools.tee(prompts)
        requests = (
            (
                self._ids(each, tools=tools, chat_template=chat_template),
                settings(not isinstance(each, str)),
            )
            for each in ahead
        )
        completions = api.completions(self.model, requests, batch_size)
        with progress_bar(total, progress) as advance:
            for prompt in prompts:
                texts = [each.text for each in itertools.islice(completions, count)]
                texts = [_joined(prompt, text) if return_full_text else text for text in texts]
                advance(1)
                yield [{"generated_text": text} for text in texts]

    def stream_text(self, prompt: Prompt, **given: Any) -> Iterator[str]:
        """What follows one prompt, in pieces as it is made."""
        usable = self.defaults.keys() & {*SETTINGS, "tools", "chat_template"}
        given = {name: self.defaults[name] for name in usable} | given
        tools, template = given.pop("tools", None), given.pop("chat_template", None)
        settings = api.text_settings(self.model, not isinstance(prompt, str), template, **given)
        ids = self._ids(prompt, tools=tools, chat_template=template)
        return api.stream_with(self.model, ids, settings)

    def _ids(self, prompt: Prompt, **for_template: Any) -> list[int]:
        if isinstance(prompt, str):
            return text_ids(self.tokenizer, prompt)
        if not _is_chat(prompt):
            raise UserError(f"A prompt is a text or a list of messages, not {prompt!r:.60}.")
        return chat_ids(self.tokenizer, prompt, **for_template)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _joined(prompt: Prompt, text: str) -> Any:
    if isinstance(prompt, str):
        return prompt + text
    *earlier, last = prompt
    if is_reply(last):
        return [*earlier, {**last, "content": (last.get("content") or "") + text}]
    return [*prompt, {"role": "assistant", "content": text}]
