"""How well the similarity of two texts' embeddings follows the scores in the data."""

import dataclasses

from flaxmodels import readers
from flaxmodels.evaluation.metrics import pearson, spearman
from flaxmodels.evaluation.task import RecordTask, Scores
from flaxmodels.evaluation.vectors import Embedder
from flaxmodels.loading import LoadedModel


@dataclasses.dataclass(kw_only=True)
class Similarity(RecordTask):
    reader = readers.read_scored_pairs
    prompt_name: str | None = None
    prompt: str | None = None

    def score(
        self, model: LoadedModel, batch_tokens: int | None = None, progress: bool | None = None
    ) -> Scores:
        embedder = Embedder(model, batch_tokens, self.max_length)
        prompt = embedder.prompt(self.prompt_name, self.prompt)
        # A text is embedded once however often it comes, so equal pairs tie.
        texts = sorted({text for pair in self.records for text in (pair.text, pair.text_pair)})
        vectors = dict(zip(texts, embedder.vectors(texts, prompt, progress), strict=True))

        def similarity(first: str, second: str) -> float:
            # A text's cosine with itself is 1 but for rounding, which must not decide ranks.
            if first == second and embedder.function == "cosine":
                return 1.0
            return float(embedder.paired(vectors[first], vectors[second]))

        found = [similarity(pair.text, pair.text_pair) for pair in self.records]
        wanted = [pair.score for pair in self.records]
        return Scores(
            {"spearman": spearman(found, wanted), "pearson": pearson(found, wanted)},
            {"pairs": len(self.records)},
            embedder.settings | {"prompt": prompt},
        )
