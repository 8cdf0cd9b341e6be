"""A stream of inputs: what errors call each one, and the windows in which it is read."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from flaxmodels.errors import UserError

# Texts are sorted within a window of so many batches, which bounds the memory that a stream takes.
_WINDOW_BATCHES = 32
_CHARACTERS_PER_TOKEN = 4


class Placed(NamedTuple):
    """An input that errors call by its `place`, such as its file and line, and not by number."""

    input: Any
    place: str


def placed(inputs: Iterable[Any], noun: str) -> Iterator[Placed]:
    """Each input with its place, which by default is `noun` and its number."""
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise UserError(f"Expected {noun.lower()}s, such as a list, not a {type(inputs).__name__}.")
    return (
        item if isinstance(item, Placed) else Placed(item, f"{noun} {number}")
        for number, item in enumerate(inputs, 1)
    )


def windows(inputs: Iterable[Placed], batch_tokens: int) -> Iterator[tuple[list[Any], list[str]]]:
    """Runs of inputs, which are texts or sequences of texts, and their places."""
    items: list[Any] = []
    places: list[str] = []
    tokens = 0
    for item, place in inputs:
        if tokens >= _WINDOW_BATCHES * batch_tokens:
            yield items, places
            items, places, tokens = [], [], 0
        items.append(item)
        places.append(place)
        characters = len(item) if isinstance(item, str) else sum(map(len, item))
        tokens += characters // _CHARACTERS_PER_TOKEN + 2
    if items:
        yield items, places


def twice(items: Iterator[Any]) -> tuple[Iterator[Any], Iterator[Any]]:
    """As `itertools.tee`, which would hold on to dozens of items that both have passed."""
    queues: list[collections.deque[Any]] = [collections.deque(), collections.deque()]

    def copy(own: collections.deque[Any]) -> Iterator[Any]:
        while True:
            for item in itertools.islice(items, 0 if own else 1):
                for queue in queues:
                    queue.append(item)
            if not own:
                return
            yield own.popleft()

    return copy(queues[0]), copy(queues[1])
