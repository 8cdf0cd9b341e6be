"""Exact match and F1 of extracted answers, as SQuAD scores them."""

import dataclasses

from flaxmodels import readers
from flaxmodels.evaluation.metrics import answer_metrics
from flaxmodels.evaluation.task import RecordTask, Scores
from flaxmodels.loading import LoadedModel
from flaxmodels.models.host_inputs import max_length as model_limit
from flaxmodels.pipelines import QuestionAnsweringPipeline
from flaxmodels.targets import answers
from flaxmodels.targets.windows import resolved_stride


@dataclasses.dataclass(kw_only=True)
class QuestionAnswering(RecordTask):
    head = "question-answering"
    reader = readers.read_questions
    stride: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.unanswerable = sum(not record.answers for record in self.records)

    def predict(
        self, model: LoadedModel, batch_tokens: int | None = None, progress: bool | None = None
    ) -> list[str]:
        """Returns each answer of `model`. It may be "" only if some questions have none."""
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
                "stride": resolved_stride(self.stride, limit),
                "max_answer_length": answers.LONGEST_ANSWER,
            },
        )
