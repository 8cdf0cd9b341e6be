"""Exact match and F1 of extracted answers, as SQuAD scores them."""

import collections
import re
import string
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from flaxmodels import readers
from flaxmodels.evaluation.task import Data, Scores, Task
from flaxmodels.loading import LoadedModel
from flaxmodels.models.host_inputs import max_length as model_limit
from flaxmodels.pipelines import QuestionAnsweringPipeline
from flaxmodels.targets import answers
from flaxmodels.targets.windows import settled_stride
from flaxmodels.targets.words import is_han

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


class QuestionAnswering(Task):
    head = "question-answering"

    def __init__(
        self,
        data: Data,
        *,
        split: str | None = None,
        columns: Mapping[str, str] | None = None,
        max_length: int | None = None,
        stride: int | None = None,
    ) -> None:
        self.read(readers.read_questions, data, split, columns)
        self.unanswerable = sum(not record.answers for record in self.records)
        self.max_length, self.stride = max_length, stride

    def predict(
        self, model: LoadedModel, batch_tokens: int | None = None, progress: bool | None = None
    ) -> list[str]:
        """Each question's answer. It may be "" only if the data has questions without one."""
        pipe = QuestionAnsweringPipeline(model, batch_tokens)
        pairs = [(record.question, record.context) for record in self.records]
        found = pipe.logits(pairs, self.max_length, self.stride, progress)
        return [answers.best_answer(*each, self.unanswerable > 0) for each in found]

    def score(
        self, model: LoadedModel, batch_tokens: int | None = None, progress: bool | None = None
    ) -> Scores:
        limit = self.max_length or min(answers.USUAL_LENGTH, model_limit(model.config))
        return Scores(
            answer_metrics(self.predict(model, batch_tokens, progress), self.records),
            {"questions": len(self.records), "unanswerable": self.unanswerable},
            {
                "max_length": limit,
                "stride": settled_stride(self.stride, limit),
                "max_answer_length": answers.LONGEST_ANSWER,
            },
        )


def answer_metrics(found: Sequence[str], questions: Sequence[readers.Question]) -> dict[str, float]:
    """Means, from 0 to 1, of each answer's best score against those of its question.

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
