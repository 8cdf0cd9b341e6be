"""The forms in which a call may give its texts."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flaxmodels.errors import UserError


def texts_or_pairs(text: Any, text_pair: Any) -> list[Any]:
    """Returns `text` and `text_pair`, in any of transformers' forms, as texts or pairs."""
    if isinstance(text, str | bytes) or not isinstance(text, Iterable):
        # As in transformers, an empty second text makes no pair here, though it does in a batch.
        return [text if text_pair in (None, "") else (text, text_pair)]
    if isinstance(text, Mapping):
        raise UserError("Expected a text or a list of texts, not a dict.")
    if text_pair is None:
        return [tuple(item) if isinstance(item, list) else item for item in text]
    texts = list(text)
    is_list = isinstance(text_pair, Collection) and not isinstance(text_pair, str)
    if not is_list or len(text_pair) != len(texts):
        raise UserError("text_pair must hold one text for each of text.")
    return list(zip(texts, text_pair, strict=True))


def word_lists(text: Any, text_pair: Any) -> tuple[list[Any], bool]:
    """Returns lists of words, or pairs of them, and whether `text` came as a batch."""
    if not isinstance(text, list | tuple):
        raise UserError("With is_split_into_words, a text is a list of words.")
    is_batch = bool(text) and not isinstance(text[0], str)
    if not is_batch:
        text, text_pair = [text], None if text_pair is None else [text_pair]
    if text_pair is None:
        return [list(words) if isinstance(words, tuple) else words for words in text], is_batch
    return texts_or_pairs(text, text_pair), is_batch


def check_text(text: object, name: str) -> None:
    """Refuses what no tokenizer can encode. The message starts with `name`."""
    if not isinstance(text, str):
        raise UserError(f"{name} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not valid Unicode: {error.reason}.") from None
