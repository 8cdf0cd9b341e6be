"""What the loop takes from a run's data, be it a stream of text or a set of records."""

import abc
import contextlib
import functools
import itertools
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np

from flaxmodels import readers
from flaxmodels.configs.run import RunConfig
from flaxmodels.errors import UserError
from flaxmodels.io.paths import absolute
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.cluster import is_primary
from flaxmodels.train.data.examples import Example
from flaxmodels.train.data.layout import BatchLayout
from flaxmodels.train.data.packed import ABSENT, PackedBatches
from flaxmodels.train.data.stream import Corpus, held_out_batches, training_batches
from flaxmodels.train.objectives.base import Batch, SpecialTokens, Terms, TextObjective
from flaxmodels.train.objectives.records import RecordObjective

_logger = logging.getLogger(__name__)

Batches = contextlib.AbstractContextManager[Iterator[Batch]]
# Gives a batch's sums, weights and predictions, on the host.
Scorer = Callable[[Batch], tuple[Terms, Terms, Batch]]
Measures = tuple[Terms, Terms, dict[str, float]]

_RECORDS_AT_ONCE = 4096
_BATCHES_AHEAD = 4
_HELD_OUT_SEED = 0
_FEW_RECORDS = 50


class Feed(abc.ABC):
    """Gives the loop its training batches, and evaluates on the held-out ones.

    Attributes:
        rows_per_epoch: the places in all of an epoch's batches.
        tokens: how many each source has.
        digest: a checksum of the data, where it is not kept in token stores.
        text_length: the tokens in a typical text, for counting FLOPs.
    """

    rows_per_epoch: int
    tokens: list[int]
    digest: int = 0
    text_length: int
    has_held_out: bool

    @abc.abstractmethod
    def batches(self, first_row: int, count: int) -> Batches:
        """Gives `count` training batches on the devices from `first_row` on, made ahead of use."""

    @abc.abstractmethod
    def evaluate(self, score: Scorer) -> Measures:
        """Calls `score` on held-out batches. Returns the sums, weights and further measures."""


class TextFeed(Feed):
    """Every host reads only its own rows of a stream of tokens."""

    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        objective: TextObjective,
        layout: BatchLayout,
        special: SpecialTokens,
    ) -> None:
        self._config, self._special = config, special
        self._data = corpus, objective, layout
        self.rows_per_epoch, self.tokens = corpus.rows_per_epoch, corpus.tokens
        self.text_length, self.has_held_out = config.data.length, bool(len(corpus.held_out))
        self._most_batches = config.eval.batches or len(corpus.held_out)

    def batches(self, first_row: int, count: int) -> Batches:
        return training_batches(*self._data, first_row, count)

    def evaluate(self, score: Scorer) -> Measures:
        with held_out_batches(*self._data, self._most_batches) as batches:
            sums, weights = _added([score(batch)[:2] for batch in batches])
        return sums, weights, {"unigram_loss": self._unigram_loss} if is_primary() else {}

    @functools.cached_property
    def _unigram_loss(self) -> float:
        corpus, objective, layout = self._data
        rows = self._most_batches * layout.batch_size
        return corpus.unigram_loss(rows, objective.model.config.vocab_size, self._special.ids)


class RecordFeed(Feed):
    """Every host reads and tokenizes all the records, and holds their ids."""

    def __init__(
        self,
        config: RunConfig,
        objective: RecordObjective,
        layout: BatchLayout,
        tokenizer: Tokenizer,
    ) -> None:
        self._objective, self._batch_size = objective, layout.batch_size
        self._most_batches = config.eval.batches
        sources, names, held_out_records = [], [], 0
        notices: dict[RecordObjective, Counter[str]] = {}
        self._held_out: list[Example] = []
        for patterns, share, kept, apart in read_sources(config, type(objective)):
            own = objective.for_source(patterns)
            notices[own] = own.notices
            self._held_out += _examples(own, apart, tokenizer)
            held_out_records += len(apart)
            if share is not None:
                names.append(", ".join(patterns))
                sources.append((_examples(own, kept, tokenizer), share))
                if not sources[-1][0]:
                    raise UserError(f"{names[-1]} gives no example to train on.")
            self.digest = _digest(patterns, "validation" if share is None else "train", self.digest)
        self.training = PackedBatches(sources, layout, config.seed if config.data.shuffle else None)
        self.rows_per_epoch = self.training.per_epoch * layout.batch_size
        self.tokens = self.training.tokens
        texts = sum(len(example.texts) for examples, _ in sources for example in examples)
        self.text_length = max(sum(self.tokens) // texts, 1)
        self.has_held_out = bool(self._held_out)
        if self._held_out:
            self._evaluation = PackedBatches([(self._held_out, 1.0)], layout, _HELD_OUT_SEED)
        if is_primary():
            self._report(config, names, held_out_records, sum(notices.values(), Counter()))

    def _report(
        self, config: RunConfig, names: list[str], held_out_records: int, notices: Counter[str]
    ) -> None:
        for notice, count in notices.items():
            _logger.warning(f"Examples that {notice}: {count:,}.")
        for name, passes in zip(names, self.training.passes, strict=True) if names[1:] else ():
            _logger.info(f"An epoch goes {passes:.3g} times through {name}.")
        if held_out_records and not config.data.eval:
            _logger.info(f"data.holdout keeps {held_out_records:,} records from training.")
        if 0 < held_out_records < _FEW_RECORDS and config.eval.best != "last":
            _logger.warning(
                f"Only {held_out_records} held-out records pick the step to export. Hold out more, "
                "or set eval.best=last."
            )

    def batches(self, first_row: int, count: int) -> Batches:
        return _made_ahead(self.training, first_row // self._batch_size, count)

    def evaluate(self, score: Scorer) -> Measures:
        packed = self._evaluation
        count = min(self._most_batches or packed.per_epoch, packed.per_epoch)
        with _made_ahead(packed, 0, count) as batches:
            scored = [score(batch) for batch in batches]
        members = np.concatenate([packed.members(index)[1] for index in range(count)])
        places = np.argsort(members)[np.count_nonzero(members == ABSENT) :]
        predictions = jax.tree.map(
            lambda *parts: np.concatenate([np.concatenate(part) for part in parts])[places],
            *(each[2] for each in scored),
        )
        examples = [self._held_out[at] for at in members[places]]
        metrics = self._objective.metrics(examples, predictions)
        sums, weights = _added([each[:2] for each in scored])
        return sums, weights, {f"eval_{name}": value for name, value in metrics.items()}


def read_sources(
    config: RunConfig, objective: type[RecordObjective]
) -> Iterator[tuple[list[str], float | None, list[Any], list[Any]]]:
    """Yields each source's patterns and share, its records to train on, and those held out.

    `objective` reads the sources of `config`. `data.eval` comes last, and has no share.
    """
    data = config.data

    def read(patterns: list[str], split: str) -> list[Any]:
        for path in readers.source_files(patterns, split=split):
            if absolute(config.out) in absolute(path).parents:
                raise UserError(f"The run's own {path} would be read as data. Give another out.")
        return list(objective.read(patterns, split=split, columns=data.columns or None))

    exponent = objective.size_exponent if isinstance(data.train, list) else None
    sources = [([each], 1.0) for each in data.train] if exponent else data.train_sources
    for patterns, share in sources:
        kept, apart = read(patterns, "train"), []
        if data.holdout and not data.eval:
            # At random, since the labels in a file may take turns.
            draws = np.random.RandomState(_HELD_OUT_SEED).permutation(len(kept))
            is_apart = draws < int(data.holdout * len(kept))
            kept, apart = (list(itertools.compress(kept, x)) for x in (~is_apart, is_apart))
        yield patterns, len(kept) ** exponent if exponent else share, kept, apart
    if data.eval:
        yield data.eval_patterns, None, [], read(data.eval_patterns, "validation")


def _examples(
    objective: RecordObjective, records: Sequence[Any], tokenizer: Tokenizer
) -> list[Example]:
    return [
        example
        for at in range(0, len(records), _RECORDS_AT_ONCE)
        for example in objective.examples(records[at : at + _RECORDS_AT_ONCE], tokenizer)
    ]


def _digest(patterns: list[str], split: str, digest: int) -> int:
    for path in readers.source_files(patterns, split=split):
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest = zlib.crc32(block, digest)
    return digest


def _made_ahead(packed: PackedBatches, first: int, count: int) -> Batches:
    batches = grain.MapDataset.range(first, first + count).map(packed.__getitem__)
    return contextlib.closing(iter(batches.to_iter_dataset(grain.ReadOptions(1, _BATCHES_AHEAD))))


def _added(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *terms: np.sum(terms, dtype=np.float64), *parts)
