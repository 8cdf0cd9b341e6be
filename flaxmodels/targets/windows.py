"""Overlapping windows, for a text that is longer than a row may be."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flaxmodels.errors import UserError
from flaxmodels.tokenizer.frames import Frame, overlapping_spans

_USUAL_STRIDE = 128


class TextWindow(NamedTuple):
    """A row of `ids` that holds the text's tokens `seen`, from its position `lead` on.

    It answers for the tokens `owned`: those that have more context here than in its neighbours.
    """

    ids: list[int]
    lead: int
    seen: slice
    owned: slice

    def position(self, token: int | np.ndarray) -> int | np.ndarray:
        """Returns where the text's `token` is in the row."""
        return token - self.seen.start + self.lead

    def part(self, values: np.ndarray, tokens: slice) -> np.ndarray:
        """Returns, of `values` for the whole row, those of the text's `tokens`."""
        return values[self.position(tokens.start) : self.position(tokens.stop)]


def resolved_stride(stride: int | None, limit: int) -> int:
    """Returns the tokens that two windows share: `stride`, or a third of `limit` up to 128."""
    if stride is not None and not 0 <= stride < limit:
        raise UserError(f"The stride must be from 0 to {limit - 1}, not {stride}.")
    return min(limit // 3, _USUAL_STRIDE) if stride is None else stride


def windows(ids: list[int], frame: Frame, limit: int, stride: int) -> list[TextWindow]:
    """Returns rows of at most `limit` tokens that hold all of `ids`. An empty text has none."""
    if (room := limit - frame.size) < 1:
        raise UserError(f"A length of {limit} tokens leaves no room for text.")
    spans = overlapping_spans(len(ids), room, stride if stride < room else room // 2)
    borders = [0, *((a.stop + b.start) // 2 for a, b in itertools.pairwise(spans)), len(ids)]
    return [
        TextWindow(frame.around(ids[span]), len(frame.before), span, slice(*ends))
        for span, ends in zip(spans, itertools.pairwise(borders), strict=True)
        if ids
    ]


def stitched(parts: Sequence[TextWindow], values: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Joins each window's `values` [row, width] into [tokens, width] for the whole text."""
    owned = (part.part(own, part.owned) for part, own in zip(parts, values, strict=True))
    return np.concatenate([np.zeros((0, width), np.float32), *owned])
