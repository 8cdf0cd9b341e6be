"""Accuracy, F1 and Matthews' correlation of classes; correlation and error of regression."""

import numpy as np

from flaxmodels import readers
from flaxmodels.evaluation.metrics import class_metrics
from flaxmodels.evaluation.task import RecordTask, Scores
from flaxmodels.loading import LoadedModel
from flaxmodels.models.host_inputs import max_length as model_limit
from flaxmodels.pipelines import TextClassificationPipeline
from flaxmodels.targets.classes import class_targets, problem_type


class Classification(RecordTask):
    head = "sequence-classification"
    reader = readers.read_labelled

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
