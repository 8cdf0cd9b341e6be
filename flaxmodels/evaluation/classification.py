"""Accuracy, F1 and Matthews' correlation of classes; correlation and error of regression."""

from collections.abc import Mapping

import numpy as np

from flaxmodels import readers
from flaxmodels.evaluation.correlation import pearson, spearman
from flaxmodels.evaluation.task import Data, Scores, Task
from flaxmodels.loading import LoadedModel
from flaxmodels.models.host_inputs import max_length as model_limit
from flaxmodels.pipelines import TextClassificationPipeline
from flaxmodels.targets.classes import MULTIPLE, REGRESSION, class_targets, problem_type


class Classification(Task):
    head = "sequence-classification"

    def __init__(
        self,
        data: Data,
        *,
        split: str | None = None,
        columns: Mapping[str, str] | None = None,
        max_length: int | None = None,
    ) -> None:
        self.read(readers.read_labelled, data, split, columns)
        self.max_length = max_length

    def score(
        self, model: LoadedModel, batch_tokens: int | None = None, progress: bool | None = None
    ) -> Scores:
        pipe = TextClassificationPipeline(model, batch_tokens)
        targets, problem = class_targets(self.records, model.config), problem_type(model.config)
        texts = [record[:2] for record in self.records]
        logits = np.stack(list(pipe.logits(texts, True, self.max_length, progress)))
        return Scores(
            class_metrics(logits, targets, problem),
            {"examples": len(texts)},
            {"problem_type": problem, "max_length": self.max_length or model_limit(model.config)},
        )


def class_metrics(logits: np.ndarray, targets: np.ndarray, problem: str) -> dict[str, float]:
    """Of logits [examples, labels] and `class_targets`, as scikit-learn and SciPy define them."""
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
        "f1": float(f1(hits.sum(), sizes.sum())),
        "f1_macro": float(f1(hits, sizes).mean()),
        "accuracy": float((found == wanted).all(-1).mean()),
    }


def _choice_metrics(logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    total, count = logits.shape
    chosen = logits.argmax(-1)
    hits, found, wanted = (
        np.bincount(ids, minlength=count).astype(np.float64)
        for ids in (chosen[chosen == targets], chosen, targets)
    )
    each = f1(hits, found + wanted)
    macro = float(each[found + wanted > 0].mean())
    spread = np.sqrt((total**2 - found @ found) * (total**2 - wanted @ wanted))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(each[1]) if count == 2 else macro,
        "f1_macro": macro,
        "matthews": float((hits.sum() * total - found @ wanted) / spread) if spread else 0.0,
    }


def f1(hits: np.ndarray | int, found_and_wanted: np.ndarray | int) -> np.ndarray:
    """0 where nothing was found or wanted."""
    return 2 * hits / np.maximum(found_and_wanted, 1)
