"""The tasks' metrics.

They are written out to spare four dependencies, and tested against those: scikit-learn, seqeval,
torchmetrics and pytrec_eval.
"""

import collections
import math
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from flaxmodels.readers import Question
from flaxmodels.targets.classes import MULTIPLE, REGRESSION
from flaxmodels.targets.words import entities, is_han

Tags = Sequence[str]
Qrels = Mapping[str, Mapping[str, int]]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def class_metrics(logits: np.ndarray, targets: np.ndarray, problem: str) -> dict[str, float]:
    """Scores `logits` [examples, labels] against `targets`, as scikit-learn and SciPy do."""
    if problem == REGRESSION:
        columns = list(zip(logits.T, targets.T, strict=True))
        return {
            "pearson": float(np.mean([pearson(*pair) for pair in columns])),
            "spearman": float(np.mean([spearman(*pair) for pair in columns])),
            "mse": float(np.square(logits - targets, dtype=np.float64).mean()),
        }
    if problem == MULTIPLE:
        return _flag_metrics(logits > 0, targets > 0)
    return _choice_metrics(logits, targets)


def _flag_metrics(found: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    hits, sizes = (found & wanted).sum(0), found.sum(0) + wanted.sum(0)
    return {
        "f1": float(_f1(hits.sum(), sizes.sum())),
        "f1_macro": float(_f1(hits, sizes).mean()),
        "accuracy": float((found == wanted).all(-1).mean()),
    }


def _choice_metrics(logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    total, count = logits.shape
    chosen = logits.argmax(-1)
    hits, found, wanted = (
        np.bincount(ids, minlength=count).astype(np.float64)
        for ids in (chosen[chosen == targets], chosen, targets)
    )
    each = _f1(hits, found + wanted)
    macro = float(each[found + wanted > 0].mean())
    spread = np.sqrt((total**2 - found @ found) * (total**2 - wanted @ wanted))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(each[1]) if count == 2 else macro,
        "f1_macro": macro,
        "matthews": float((hits.sum() * total - found @ wanted) / spread) if spread else 0.0,
    }


def _f1(hits: np.ndarray | int, found_and_wanted: np.ndarray | int) -> np.ndarray:
    """Returns the F1 score, which is 0 where nothing was found or wanted."""
    return 2 * hits / np.maximum(found_and_wanted, 1)


def entity_metrics(found: Iterable[Tags], wanted: Iterable[Tags]) -> dict[str, float]:
    """Scores the tags `found` against those `wanted`, as seqeval does. Accuracy is by word."""
    hits = claimed = present = right = words = 0
    for ours, theirs in zip(found, wanted, strict=True):
        own, true = set(entities(ours)), set(entities(theirs))
        hits, claimed, present = hits + len(own & true), claimed + len(own), present + len(true)
        right += sum(a == b for a, b in zip(ours, theirs, strict=True))
        words += len(theirs)
    return {
        "f1": float(_f1(hits, claimed + present)),
        "precision": hits / max(claimed, 1),
        "recall": hits / max(present, 1),
        "accuracy": right / max(words, 1),
    }


def answer_metrics(found: Sequence[str], questions: Sequence[Question]) -> dict[str, float]:
    """Scores each answer `found` against the best match among its question's, from 0 to 1.

    SQuAD's F1 takes a Chinese answer for one word. If most are, `f1_characters` scores them too.
    """
    wanted = [[answer.text for answer in each.answers] or [""] for each in questions]

    def mean(
        measure: Callable[[list[str], list[str]], float], split: Callable[[str], list[str]]
    ) -> float:
        return fmean(
            max(measure(split(ours), split(text)) for text in theirs)
            for ours, theirs in zip(found, wanted, strict=True)
        )

    metrics = {"f1": mean(_overlap, _words), "exact_match": mean(list.__eq__, _words)}
    if 2 * sum(any(map(is_han, texts[0])) for texts in wanted) > len(wanted):
        metrics["f1_characters"] = mean(_overlap, _characters)
    return metrics


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _characters(text: str) -> list[str]:
    kept = (c for c in text if not unicodedata.category(c).startswith("P"))
    return _words("".join(f" {c} " if is_han(c) else c for c in kept))


def _overlap(ours: list[str], theirs: list[str]) -> float:
    shared = (collections.Counter(ours) & collections.Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0


def ranking_metrics(qrels: Qrels, ranks: Mapping[tuple[str, str], int]) -> dict[str, float]:
    """Returns trec_eval's mean measures. A document that `ranks` lacks counts as not found."""

    def gained(found: Iterator[tuple[float, int]]) -> float:
        return math.fsum(gain / math.log2(rank + 1) for rank, gain in found if rank <= 10)

    values = collections.defaultdict(list)
    for query, row in qrels.items():
        gains = {document: gain for document, gain in row.items() if gain > 0}
        places = [ranks.get((query, document), math.inf) for document in gains]
        ideal = gained(enumerate(sorted(gains.values(), reverse=True), 1))
        values["ndcg@10"].append(gained(zip(places, gains.values(), strict=True)) / (ideal or 1))
        for depth in (10, 100):
            found = sum(place <= depth for place in places)
            values[f"recall@{depth}"].append(found / max(len(places), 1))
        first = min(places, default=math.inf)
        values["mrr@10"].append(1 / first if first <= 10 else 0)
    return {name: math.fsum(each) / len(each) for name, each in values.items()}


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    """Returns the correlation of `first` with `second`, or NaN if either is constant."""
    x, y = (np.asarray(values, np.float64) for values in (first, second))
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else math.nan


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    """Returns the correlation of the ranks of `first` with those of `second`."""
    return pearson(_ranks(first), _ranks(second))


def _ranks(values: ArrayLike) -> np.ndarray:
    """Equal values share the mean of their ranks, and NaN has none."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), np.nan, (counts.cumsum() - (counts - 1) / 2)[index])
