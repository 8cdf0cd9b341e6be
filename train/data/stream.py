"""The order of rows, as a pure function of the seed, and the batches that a host makes of it."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import grain
import numpy as np

from flaxmodels.io.reading import READ_THREADS
from flaxmodels.train.data.layout import Batch, BatchLayout
from flaxmodels.train.data.rows import Row, Rows

_ROTATED_ROWS = 64
_BATCHES_AHEAD = 4
_UNIGRAM_TOKENS = 1 << 21
# Held-out rows and their masks are the same in every run, so that losses compare.
_HELD_OUT_SEED = 0


class RowBatcher(Protocol):
    """The part of a `TextObjective` that turns rows into batches."""

    def example(self, row: Row, index: int, rng: np.random.Generator) -> Any: ...

    def collate(self, examples: Sequence[Any]) -> Batch: ...


class Corpus:
    """An endless shuffled mixture of training rows, and a finite set of held-out ones.

    Args:
        sources: each source's rows, with its share of the mixture.
        seed: picks the order, which is new for each source in each of its epochs.
        held_out: rows to evaluate on.
        holdout: without `held_out`, the share of each source's rows to set apart, evenly spaced.
    """

    def __init__(
        self,
        sources: Sequence[tuple[Rows, float]],
        seed: int,
        held_out: Rows | None = None,
        holdout: float = 0.0,
    ) -> None:
        self.seed = seed
        self.tokens = [rows.tokens for rows, _ in sources]
        every_rows = [rows for rows, _ in sources] + ([held_out] if held_out else [])
        self.threads = READ_THREADS if any(rows.in_bucket for rows in every_rows) else 0
        period = round(1 / holdout) if holdout and held_out is None else None
        kept, apart = zip(*(_split(rows, period) for rows, _ in sources), strict=True)
        self.rows_per_epoch = sum(map(len, kept))
        seeds = np.random.SeedSequence(seed).generate_state(len(kept)).tolist()
        endless = [part.shuffle(own).repeat() for part, own in zip(kept, seeds, strict=True)]
        self._is_mixture = len(endless) > 1
        self._mixture = grain.MapDataset.mix(endless, [weight for _, weight in sources])

        parts = list(filter(len, [grain.MapDataset.source(held_out)] if held_out else apart))
        self.held_out: Any = []
        if parts:
            self.held_out = grain.MapDataset.concatenate(parts).shuffle(_HELD_OUT_SEED)

    def __getitem__(self, index: int) -> Row:
        if self._is_mixture:
            # Sources take turns in a fixed cycle, and so do mask ratios. Turning each block of
            # rows at random keeps a source from always meeting the same ratio.
            block, place = divmod(index, _ROTATED_ROWS)
            turn = zlib.crc32(f"{self.seed} {block}".encode())
            index = block * _ROTATED_ROWS + (place + turn) % _ROTATED_ROWS
        return self._mixture[index]  # type: ignore[return-value]

    def unigram_loss(self, held_out_rows: int, vocab_size: int, special: Sequence[int]) -> float:
        """Returns the loss of guessing each token by its count in training, plus one.

        It is measured on up to `held_out_rows`, over the `vocab_size` ids that are not `special`.
        """
        sampled = max(_UNIGRAM_TOKENS // len(self[0].input_ids), 1)
        ordinary = ~np.isin(np.arange(vocab_size), special)

        def counts(rows: Any, number: int) -> np.ndarray:
            with ThreadPoolExecutor(self.threads or 1) as pool:
                read = pool.map(rows.__getitem__, range(min(number, sampled)))
                ids = np.concatenate([row.input_ids[row.segment_ids != 0] for row in read])
            return np.bincount(ids, minlength=vocab_size)[ordinary]

        seen = counts(self, self.rows_per_epoch) + 1
        asked = counts(self.held_out, min(held_out_rows, len(self.held_out)))
        return float(-asked @ np.log(seen / seen.sum()) / max(asked.sum(), 1))


def _split(rows: Rows, period: int | None) -> tuple[Any, Any]:
    """The rows to train on, and the last of every `period`."""
    if period is None:
        return grain.MapDataset.source(rows), []
    kept = grain.MapDataset.range(len(rows) - len(rows) // period)
    apart = grain.MapDataset.range(len(rows) // period)
    return (
        kept.map(lambda index: rows[index + index // (period - 1)]),
        apart.map(lambda index: rows[(index + 1) * period - 1]),
    )


def training_batches(
    corpus: Corpus, objective: RowBatcher, layout: BatchLayout, first_row: int, count: int
) -> contextlib.AbstractContextManager[Iterator[Batch]]:
    """Gives `count` batches on the devices, from row `first_row` of `corpus`, made ahead of use.

    `objective` turns rows into arrays, and `layout` places them.
    """

    def example(index: int) -> Any:
        index += first_row
        return objective.example(corpus[index], index, np.random.default_rng((corpus.seed, index)))

    return _batches(example, objective, layout, count, corpus.threads)


def held_out_batches(
    corpus: Corpus, objective: RowBatcher, layout: BatchLayout, most: int
) -> contextlib.AbstractContextManager[Iterator[Batch]]:
    """Gives up to `most` batches of held-out rows, like `training_batches`, the last padded."""
    rows = corpus.held_out
    padding = Row(*map(np.zeros_like, rows[0]))

    def example(index: int) -> Any:
        row = rows[index] if index < len(rows) else padding
        return objective.example(row, index, np.random.default_rng((_HELD_OUT_SEED, index)))

    count = min(most, -(-len(rows) // layout.batch_size))
    return _batches(example, objective, layout, count, corpus.threads)


@contextlib.contextmanager
def _batches(
    example: Callable[[int], Any],
    objective: RowBatcher,
    layout: BatchLayout,
    count: int,
    threads: int,
) -> Iterator[Iterator[Batch]]:
    own = layout.local_rows()
    examples = grain.MapDataset.range(count * len(own)).map(
        lambda at: example(at // len(own) * layout.batch_size + own[at % len(own)])
    )
    batches = examples.to_iter_dataset(grain.ReadOptions(threads, 4 * threads)).batch(
        len(own), batch_fn=lambda batch: layout.assemble(batch, objective.collate)
    )
    ahead = grain.experimental.ThreadPrefetchIterDataset(
        batches, prefetch_buffer_size=_BATCHES_AHEAD
    )
    with contextlib.closing(iter(ahead)) as iterator:
        yield iterator
