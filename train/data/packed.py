"""Batches of examples: a pure function of the seed, in few shapes, with next to no padding.

Sorted by length, a source's examples fall into as many bands as a batch has places, and a batch
takes one from each band at random. So all batches have about the same number of tokens, and dealing
a batch out back and forth gives about the same number to each row of each device.
"""

import functools
from collections.abc import Sequence

import grain
import jax
import numpy as np

from flaxmodels.train.data.examples import Example, collate
from flaxmodels.train.data.layout import BatchLayout

ABSENT = -1

# Shorter rows pack unevenly, and longer ones cost where attention cannot skip other texts.
_ROW_TOKENS, _ROW_EXAMPLES = 2048, 4
# Each further shape costs a compilation, so it must spare this share and number of tokens.
_MOST_SHAPES, _SPARED_SHARE, _SPARED_TOKENS = 4, 0.08, 4096


def epoch_batches(
    sizes: Sequence[int] | np.ndarray, batch_size: int, seed: Sequence[int] | None
) -> np.ndarray:
    """Returns indices [batches, batch_size] with each example once, and ABSENT in spare places.

    `sizes` gives each example's tokens. Without a `seed` the examples keep their order.
    """
    spare = np.full(-len(sizes) % batch_size, ABSENT)
    if seed is None:
        return np.append(np.arange(len(sizes)), spare).reshape(-1, batch_size)
    bands = np.append(spare, np.argsort(sizes, kind="stable")).reshape(batch_size, -1)
    # NumPy promises this generator's numbers for all its releases, which a resumed run relies on.
    draws = np.random.RandomState(seed).random_sample(bands.shape)
    return np.take_along_axis(bands, draws.argsort(axis=1), axis=1).T


class PackedBatches:
    """An endless run of batches, each from one source. Which examples meet is the same on any mesh.

    Args:
        sources: each source's examples, with its share of the batches.
        layout: of a batch over devices and micro-batches.
        seed: picks the order, which is new in each of a source's epochs. None keeps the order.

    Attributes:
        per_epoch: the batches that hold every example of every source once.
        passes: how often so many batches go through each source.
        lengths: those that rows are padded to.
    """

    def __init__(
        self,
        sources: Sequence[tuple[Sequence[Example], float]],
        layout: BatchLayout,
        seed: int | None,
    ) -> None:
        self._sources = [examples for examples, _ in sources]
        self._layout, self._seed = layout, seed
        # ABSENT indexes the 0 at the end.
        self._sizes = [np.array([*(x.size for x in examples), 0]) for examples in self._sources]
        self._texts = max(len(x.texts) for examples in self._sources for x in examples)
        self._epoch = functools.lru_cache(2 * len(sources))(self._make_epoch)
        self.tokens = [int(sizes.sum()) for sizes in self._sizes]

        first = [sizes[self._epoch(number, 0)] for number, sizes in enumerate(self._sizes)]
        self._counts = [len(sizes) for sizes in first]
        self.per_epoch = sum(self._counts)
        shares = np.array([share for _, share in sources])
        self.passes = self.per_epoch * shares / shares.sum() / self._counts
        self._rows = self._rows_of_a_group(first)
        # No later epoch's batch outgrows one of the longest example of every band.
        fullest = [np.sort(sizes).max(axis=0) if seed is not None else sizes for sizes in first]
        limit = max(int(self._needed(sizes).max()) for sizes in fullest)
        needed = np.concatenate([self._needed(sizes) for sizes in first])
        rows = self._rows * layout.batch_size // layout.rows
        self.lengths = _few_lengths(needed, limit, rows)

        turns = [
            grain.MapDataset.source([number]).repeat().map_with_index(lambda at, own: (own, at))
            for number in range(len(sources))
        ]
        self._turns = grain.MapDataset.mix(turns, shares.tolist())

    def members(self, index: int) -> tuple[int, np.ndarray]:
        """Returns the source of batch `index`, and which of its examples takes each place."""
        source, turn = self._turns[index]  # type: ignore[misc]
        epoch, place = divmod(turn, self._counts[source])
        chosen = self._epoch(source, epoch)[place]
        by_size = chosen[np.argsort(self._sizes[source][chosen], kind="stable")]
        return source, self._dealt(by_size).ravel()

    def __getitem__(self, index: int) -> dict[str, jax.Array]:
        source, members = self.members(index)
        examples, needed = self._sources[source], self._needed(self._sizes[source][members])
        own = members[self._layout.local_rows()]
        return self._layout.assemble(
            [None if at == ABSENT else examples[at] for at in own],
            self._collator(source, min(length for length in self.lengths if length >= needed)),
        )

    def largest(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes of a batch with the longest rows."""
        empty = self._collator(0, max(self.lengths))([None] * self._layout.rows)
        return self._layout.abstract(empty)

    def _collator(self, source: int, length: int) -> functools.partial[dict[str, np.ndarray]]:
        like, texts = self._sources[source][0], self._texts
        return functools.partial(collate, like=like, rows=self._rows, length=length, texts=texts)

    def _make_epoch(self, source: int, epoch: int) -> np.ndarray:
        seed = None if self._seed is None else (self._seed, source, epoch)
        return epoch_batches(self._sizes[source][:-1], self._layout.batch_size, seed)

    def _rows_of_a_group(self, epochs: list[np.ndarray]) -> int:
        places = self._layout.rows
        tokens = places * max(sizes.mean() for sizes in epochs)
        longest = max(sizes.max() for sizes in epochs)
        most = max(tokens // max(_ROW_TOKENS, _ROW_EXAMPLES * longest), 1)
        return max(rows for rows in range(1, int(most) + 1) if places % rows == 0)

    def _dealt(self, by_size: np.ndarray) -> np.ndarray:
        """[..., batch_size] as [..., all rows, places in a row], back and forth like cards."""
        rounds = by_size.reshape(*by_size.shape[:-1], self._layout.rows // self._rows, -1).copy()
        rounds[..., 1::2, :] = rounds[..., 1::2, ::-1]
        return rounds.swapaxes(-1, -2)

    def _needed(self, sizes: np.ndarray) -> np.ndarray:
        """The length of the fullest row of each batch [..., batch_size], as kernels like it."""
        multiple = 16 if jax.default_backend() == "cpu" else 128
        fullest = self._dealt(np.sort(sizes)).sum(axis=-1).max(axis=-1)
        return np.maximum(-(-fullest // multiple), 1) * multiple


def _few_lengths(needed: np.ndarray, limit: int, rows: int) -> list[int]:
    """Row lengths up to `limit`, each of which spares much padding in batches that need these."""
    candidates, counts = np.unique(needed, return_counts=True)

    def tokens(lengths: list[int]) -> int:
        return rows * counts @ np.array(lengths)[np.searchsorted(lengths, candidates)]

    lengths = [limit]
    while len(lengths) < _MOST_SHAPES:
        more = min((sorted([*lengths, int(each)]) for each in candidates), key=tokens)
        if tokens(lengths) - tokens(more) < max(_SPARED_SHARE * tokens(lengths), _SPARED_TOKENS):
            break
        lengths = more
    return lengths
