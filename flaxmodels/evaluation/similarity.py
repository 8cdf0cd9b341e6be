"""How well the similarity of two texts' embeddings follows the scores in the data."""

from collections.abc import Mapping

from flaxmodels import readers
from flaxmodels.evaluation.correlation import pearson, spearman
from flaxmodels.evaluation.task import Data, Scores, Task
from flaxmodels.evaluation.vectors import Embedder
from flaxmodels.loading import LoadedModel


class Similarity(Task):
    def __init__(
        self,
        data: Data,
        *,
        split: str | None = None,
        columns: Mapping[str, str] | None = None,
        max_length: int | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> None:
        self.read(readers.read_scored_pairs, data, split, columns)
        self.max_length, self.prompt_name, self.prompt = max_length, prompt_name, prompt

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
