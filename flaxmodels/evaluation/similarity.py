"""Compares embeddings, and scores how well that follows the scores in the data."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from flaxmodels import readers
from flaxmodels.errors import check_choice
from flaxmodels.evaluation.metrics import pearson, spearman
from flaxmodels.evaluation.task import RecordTask, Scores
from flaxmodels.loading import LoadedModel
from flaxmodels.pipelines import EmbeddingPipeline

# Under these similarity functions, texts are the closer the shorter this norm of their difference.
_NORMS = {"euclidean": 2, "manhattan": 1}


class Embedder(EmbeddingPipeline):
    """Embeds texts at one `max_length`, and compares them by the checkpoint's own function."""

    def __init__(self, model: LoadedModel, batch_tokens: int | None, max_length: int | None):
        super().__init__(model, batch_tokens)
        own_length = self.config.max_seq_length or self.tokenizer.model_max_length
        self.max_length = self.limit(max_length, own_length)
        self.function = self.config.similarity_fn_name
        check_choice("similarity_fn_name", self.function, ("cosine", "dot", *_NORMS))

    @property
    def settings(self) -> dict[str, Any]:
        pooling = "+".join(self.config.pooling)
        return {"max_length": self.max_length, "pooling": pooling, "similarity": self.function}

    def vectors(
        self, texts: Iterable[str], prompt: str, progress: bool | None
    ) -> Iterator[np.ndarray]:
        """Yields a vector for each of `texts`, with `prompt` put before the text."""
        return self.stream(
            texts,
            prompt=prompt,
            normalize_embeddings=self.function == "cosine",
            max_length=self.max_length,
            progress=progress,
        )

    def paired(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the similarity of each row of `first` to the same row of `second`."""
        if self.function in _NORMS:
            return -np.linalg.norm(first - second, _NORMS[self.function], axis=-1)
        return np.vecdot(first, second)

    def crossed(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns the similarity of each row of `first` to every row of `second`."""
        if self.function in _NORMS:
            return np.stack([self.paired(row, second) for row in first])
        return first @ second.T


@dataclasses.dataclass(kw_only=True)
class Similarity(RecordTask):
    reader = readers.read_scored_pairs
    prompt_name: str | None = None
    prompt: str | None = None

    def score(self, model: LoadedModel) -> Scores:
        embedder = Embedder(model, self.batch_tokens, self.max_length)
        prompt = embedder.prompt(self.prompt_name, self.prompt)
        # A text is embedded once however often it comes, so equal pairs tie.
        texts = sorted({text for pair in self.records for text in (pair.text, pair.text_pair)})
        vectors = dict(zip(texts, embedder.vectors(texts, prompt, self.progress), strict=True))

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
