"""Where words end, in any script, and how tagged words make up entities."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flaxmodels.tokenizer.frames import LocatedTokens

OUTSIDE = "O"

# BILOU's and BMES's letters, as those of IOBES.
_POSITIONS = {"B": "B", "I": "I", "E": "E", "S": "S", "L": "E", "U": "S", "M": "I"}


class Entity(NamedTuple):
    """The words from `start` up to `stop`."""

    kind: str
    start: int
    stop: int


def entities(tags: Sequence[str]) -> list[Entity]:
    """Returns the runs that IOB, IOB2, IOBES or BILOU `tags` mark, as conlleval reads them."""
    found: list[Entity] = []
    is_open = False
    for word, tag in enumerate(tags):
        prefix, dash, kind = tag.partition("-")
        if prefix not in _POSITIONS:
            prefix, kind = "I", tag
        position, kind = _POSITIONS[prefix], kind if dash or kind else "_"
        if tag == OUTSIDE:
            is_open = False
            continue
        if is_open and position in "IE" and found[-1].kind == kind:
            found[-1] = found[-1]._replace(stop=word + 1)
        else:
            found.append(Entity(kind, word, word + 1))
        is_open = position in "BI"
    return found


def first_tokens(tokens: LocatedTokens) -> tuple[np.ndarray, np.ndarray]:
    """Returns the words that have any of `tokens`, and each one's first, which has its tag."""
    return np.unique(np.asarray(tokens.words), return_index=True)


def is_han(character: str) -> bool:
    """Returns whether `character` is a Chinese character."""
    return unicodedata.name(character, "").startswith(("CJK UNIFIED", "CJK COMPATIBILITY IDEO"))


def is_inside_word(text: str, place: int) -> bool:
    """Returns whether the characters around `place` belong to one run of letters and digits.

    Scripts that write no spaces have no such runs: each of their characters is a word.
    """
    return 0 < place < len(text) and _joins(text[place - 1]) and _joins(text[place])


def trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Returns the span of `text` from `start` to `end`, without its outer white space."""
    part = text[start:end]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def _joins(character: str) -> bool:
    if character.isascii():
        return character.isalnum()
    unspaced = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
    is_letter = unicodedata.category(character)[0] in "LMN"
    return is_letter and not unicodedata.name(character, "").startswith(unspaced)
