"""From the probabilities of each token's tags to the entities in a text."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from flaxmodels.targets import words
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.tokenizer.frames import LocatedTokens

STRATEGIES = ("none", "words", "simple", "first", "max", "average")


@dataclasses.dataclass
class TaggedText:
    """A text, its tokens, and their `probabilities` [tokens, tags] for the tags' `names`."""

    text: str
    tokens: LocatedTokens
    probabilities: np.ndarray
    names: Sequence[str]
    tokenizer: Tokenizer

    def results(self, strategy: str, ignored: Collection[str]) -> list[dict[str, Any]]:
        """Returns the entities under an aggregation `strategy`, less the `ignored` tags."""
        if not self.tokens.ids:
            return []
        if strategy == "none":
            return list(self._each_token(ignored))
        borders = np.append(self._word_starts(strategy), len(self.tokens.ids))
        of_words = self._of_words(borders, strategy)
        tags, scores = [self.names[tag] for tag in of_words.argmax(-1)], of_words.max(-1)
        runs = words.entities(tags) if strategy == "words" else _runs(tags)
        return [
            {
                "entity_group": kind,
                "score": float(scores[start:stop].mean()),
                **self._wording(borders[start], borders[stop], strategy),
            }
            for kind, start, stop in runs
            if kind not in ignored
        ]

    def _each_token(self, ignored: Collection[str]) -> Iterator[dict[str, Any]]:
        lead, offsets = len(self.tokenizer.frame().before), self.tokens.offsets.tolist()
        for token, tag in enumerate(self.probabilities.argmax(-1).tolist()):
            if self.names[tag] not in ignored:
                yield {
                    "entity": self.names[tag],
                    "score": float(self.probabilities[token, tag]),
                    "index": lead + token,
                    "word": self.tokenizer.convert_ids_to_tokens(self.tokens.ids[token]),
                    "start": offsets[token][0],
                    "end": offsets[token][1],
                }

    def _word_starts(self, strategy: str) -> np.ndarray:
        """The tokens at which a word starts. White space goes with the word that follows it."""
        text, offsets = self.text, self.tokens.offsets.tolist()
        if strategy == "simple":
            return np.arange(len(offsets))
        if strategy != "words":  # transformers knows no other border than a space.
            apart = [start == 0 or " " in text[start - 1 : start + 1] for start, _ in offsets[1:]]
        elif self.tokens.words is not None:
            return words.first_tokens(self.tokens)[1]
        else:
            apart = [
                start >= end and not (text[last:end].isspace() or words.is_inside_word(text, start))
                for (last, end), (start, _) in itertools.pairwise(offsets)
            ]
        return np.flatnonzero([True, *apart])

    def _of_words(self, borders: np.ndarray, strategy: str) -> np.ndarray:
        """Probabilities [words, tags]."""
        starts, each = borders[:-1], self.probabilities
        if strategy == "average":
            return np.add.reduceat(each, starts) / np.diff(borders)[:, None]
        if strategy == "max":
            peaks = each.max(-1)
            return each[[a + peaks[a:b].argmax() for a, b in itertools.pairwise(borders)]]
        return each[starts]

    def _wording(self, first: int, stop: int, strategy: str) -> dict[str, Any]:
        start, end = int(self.tokens.offsets[first, 0]), int(self.tokens.offsets[stop - 1, 1])
        if strategy != "words":
            word = self.tokenizer.decode(self.tokens.ids[first:stop])
            return {"word": word, "start": start, "end": end}
        start, end = words.trimmed(self.text, start, end)
        return {"word": self.text[start:end], "start": start, "end": end}


def _runs(tags: Sequence[str]) -> list[words.Entity]:
    """As transformers groups tags: it knows only B- and I-, and makes runs of O too."""
    marked = [tag if tag.startswith(("B-", "I-")) else f"I-{tag}" for tag in tags]
    runs = words.entities(marked)
    return [run._replace(kind=tags[run.start].split("-", 1)[-1]) for run in runs]
