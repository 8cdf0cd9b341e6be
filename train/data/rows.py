"""Cuts token stores into rows: fixed windows of the stream, any of which can be read alone."""

import bisect
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flaxmodels.errors import UserError

if TYPE_CHECKING:
    from flaxmodels.train.data.store import TokenStore

# Index entries per read: one read in a bucket costs the same up to far more than this.
_SEARCH_BLOCK = 2048
_DOCUMENTS_SAMPLED = 8


class Row(NamedTuple):
    """Both int32 [time]. Segments count from 1, and 0 is padding."""

    input_ids: np.ndarray
    segment_ids: np.ndarray


class _Stream:
    """A store as if each document began with BOS, which is put in where the store has none."""

    def __init__(self, store: "TokenStore", bos_id: int) -> None:
        self.store, self._bos_id = store, bos_id
        starts = store.starts(0, min(store.documents, _DOCUMENTS_SAMPLED)).tolist()
        head = [(start, stop) for start, stop in itertools.pairwise(starts) if start < stop]
        self._added = int(any(store.read(start, start + 1)[0] != bos_id for start, _ in head))
        self.size = len(store) + self._added * store.documents

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids from `start` up to `stop`, and the places among them where documents start."""
        earlier, places = self._documents_within(start, stop)
        added = self._added
        ids = self.store.read(start - added * earlier, stop - added * (earlier + len(places)))
        ids = ids.astype(np.int32)
        if added:
            ids = np.insert(ids, places - np.arange(len(places)), self._bos_id)
        return ids, places

    def _starts(self, first: int, last: int) -> np.ndarray:
        starts = self.store.starts(first, last)
        return starts + np.arange(first, last + 1) if self._added else starts

    def _documents_within(self, start: int, stop: int) -> tuple[int, np.ndarray]:
        """How many documents start before `start`, and where from it those up to `stop` do."""
        documents = self.store.documents
        first, starts = self._block_around(start)
        while starts[-1] < stop and (last := first + len(starts) - 1) < documents:
            starts = np.append(starts, self._starts(last + 1, min(last + _SEARCH_BLOCK, documents)))
        low, high = np.searchsorted(starts, (start, stop))
        places = starts[low:high] - start
        if (places[1:] < places[:-1]).any():
            raise self.store.damaged()
        return first + int(low), places

    def _block_around(self, place: int) -> tuple[int, np.ndarray]:
        """The first of a run of documents that covers `place`, and their starts.

        Interpolation finds it in a few reads; halving now and then bounds the worst case.
        """
        low, high, low_at, high_at = 0, self.store.documents, 0, self.size
        for attempt in range(256):
            share = 0.5 if attempt % 4 == 3 else (place - low_at) / max(high_at - low_at, 1)
            first = max(low, low + int(share * (high - low)) - _SEARCH_BLOCK // 2)
            last = min(high, first + _SEARCH_BLOCK)
            starts = self._starts(first, last)
            if place < starts[0]:
                high, high_at = first, int(starts[0])
            elif place >= starts[-1]:
                low, low_at = last, int(starts[-1])
            else:
                return first, starts
        raise self.store.damaged()


class Rows:
    """The stores' documents end to end, in windows of `length - 1` tokens.

    A document cut by a window's start gets a new BOS, in the row's spare place.
    """

    def __init__(
        self, stores: Sequence["TokenStore"], length: int, bos_id: int, vocab_size: int
    ) -> None:
        with ThreadPoolExecutor() as pool:
            self._streams = list(
                pool.map(lambda store: _Stream(store, bos_id), filter(len, stores))
            )
        self._offsets = [0, *itertools.accumulate(stream.size for stream in self._streams)]
        self._length, self._bos_id, self._vocab_size = length, bos_id, vocab_size
        self.tokens = self._offsets[-1]
        self.in_bucket = any("://" in store.name for store in stores)

    def __len__(self) -> int:
        return -(-self.tokens // (self._length - 1))

    def __getitem__(self, index: int) -> Row:
        place = index * (self._length - 1)
        stop = min(place + self._length - 1, self.tokens)
        input_ids, opens = np.zeros((2, self._length), np.int32)
        input_ids[0], opens[0], filled = self._bos_id, 1, 0
        while place < stop:
            which = bisect.bisect_right(self._offsets, place) - 1
            stream, offset = self._streams[which], self._offsets[which]
            ids, starts = stream.read(place - offset, min(stop - offset, stream.size))
            if ids.view(np.uint32).max() >= self._vocab_size:
                raise UserError(
                    f"{stream.store.name} holds the id {ids.view(np.uint32).max()}, beyond a "
                    f"vocabulary of {self._vocab_size}: another tokenizer made it."
                )
            if not filled and not (len(starts) and starts[0] == 0):
                filled = 1
            input_ids[filled : filled + len(ids)] = ids
            opens[filled + starts] = 1
            filled, place = filled + len(ids), place + len(ids)
        segment_ids = np.cumsum(opens, dtype=np.int32)
        input_ids[filled:] = segment_ids[filled:] = 0
        return Row(input_ids, segment_ids)
