"""Entity F1, as CoNLL scores it: an entity counts if its kind and both its ends are right."""

import dataclasses
import logging

import numpy as np

from flaxmodels import readers
from flaxmodels.errors import UserError
from flaxmodels.evaluation.metrics import Tags, entity_metrics
from flaxmodels.evaluation.task import RecordTask, Scores
from flaxmodels.loading import LoadedModel
from flaxmodels.models.host_inputs import max_length as model_limit
from flaxmodels.pipelines import TokenClassificationPipeline
from flaxmodels.targets.classes import Classes
from flaxmodels.targets.windows import resolved_stride
from flaxmodels.targets.words import OUTSIDE, entities, first_tokens

logger = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True)
class NamedEntities(RecordTask):
    head = "token-classification"
    reader = readers.read_tagged
    stride: int | None = None

    def predict(
        self, model: LoadedModel, batch_tokens: int | None = None, progress: bool | None = None
    ) -> list[Tags]:
        """Returns the tag that `model` gives each word, which is that of its first token."""
        pipe = TokenClassificationPipeline(model, batch_tokens)
        names = np.array(Classes(model.config).names, object)
        sentences = [record.words for record in self.records]
        found = []
        for words, tokens, logits in pipe.logits(
            sentences, True, self.max_length, self.stride, progress
        ):
            tags = np.full(len(words), OUTSIDE, object)
            tagged, firsts = first_tokens(tokens)
            tags[tagged] = names[logits[firsts].argmax(-1)]
            found.append(tags.tolist())
        return found

    def score(
        self, model: LoadedModel, batch_tokens: int | None = None, progress: bool | None = None
    ) -> Scores:
        self.check(model)
        wanted = self._wanted(Classes(model.config))
        limit = self.max_length or model_limit(model.config)
        return Scores(
            entity_metrics(self.predict(model, batch_tokens, progress), wanted),
            {"sentences": len(wanted), "entities": sum(len(entities(tags)) for tags in wanted)},
            {"max_length": limit, "stride": resolved_stride(self.stride, limit)},
        )

    def _wanted(self, classes: Classes) -> list[Tags]:
        """The data's tags in the model's spelling. One that it lacks is one that it misses."""
        places = {tag: record.place for record in self.records[::-1] for tag in record.tags}
        unknown = sorted(tag for tag in places if isinstance(tag, str) and classes.get(tag) is None)
        if classes.names[0] in ("LABEL_0", "0") or (
            unknown and places.keys() <= {*unknown, OUTSIDE}
        ):
            raise UserError(
                f"The model's tags, {classes.names[:8]}, mark none of the data's entities, "
                f"{list(places)[:8]}. id2label in its config.json names them."
            )
        if unknown:
            logger.warning(f"The model lacks the tags {', '.join(unknown)}: they count as missed.")
        names = {
            tag: str(tag) if tag in unknown else classes.names[classes.find(tag, place)]
            for tag, place in places.items()
        }
        return [[names[tag] for tag in record.tags] for record in self.records]
