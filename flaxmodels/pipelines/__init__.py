"""From texts to results: `pipeline(task, model)(texts)`."""

import dataclasses
import functools
import inspect
import os
from typing import Any

from flaxmodels.configs.errors import UserError, check_choice
from flaxmodels.loading import LoadedModel
from flaxmodels.loading.loader import Source
from flaxmodels.pipelines.base import Pipeline
from flaxmodels.pipelines.embedding import EmbeddingPipeline
from flaxmodels.pipelines.feature_extraction import FeatureExtractionPipeline
from flaxmodels.pipelines.fill_mask import FillMaskPipeline
from flaxmodels.pipelines.question_answering import QuestionAnsweringPipeline
from flaxmodels.pipelines.text_classification import TextClassificationPipeline
from flaxmodels.pipelines.text_generation import TextGenerationPipeline
from flaxmodels.pipelines.token_classification import TokenClassificationPipeline
from flaxmodels.tokenizer import Tokenizer

__all__ = [
    "EmbeddingPipeline",
    "FeatureExtractionPipeline",
    "FillMaskPipeline",
    "QuestionAnsweringPipeline",
    "TextClassificationPipeline",
    "TextGenerationPipeline",
    "TokenClassificationPipeline",
    "pipeline",
]

TASKS: dict[str, type[Pipeline]] = {
    "fill-mask": FillMaskPipeline,
    "feature-extraction": FeatureExtractionPipeline,
    "embedding": EmbeddingPipeline,
    "text-classification": TextClassificationPipeline,
    "token-classification": TokenClassificationPipeline,
    "question-answering": QuestionAnsweringPipeline,
    "text-generation": TextGenerationPipeline,
    # transformers' other names.
    "sentiment-analysis": TextClassificationPipeline,
    "ner": TokenClassificationPipeline,
}


def pipeline(
    task: str,
    model: Source | LoadedModel,
    *,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    batch_tokens: int | None = None,
    **options: Any,
) -> Any:
    """The pipeline for a task.

    Args:
        task: one of `TASKS`, such as "fill-mask" or "text-classification".
        model: a loaded model, or whatever `load` takes.
        tokenizer: in place of the model's own: a tokenizer, or where to load one from.
        batch_tokens: tokens in a batch, over all devices; by default what suits the platform.
        **options: defaults for the pipeline's calls, such as `top_k`, and the keywords of `load`,
            such as `dtype` and `mesh`.
    """
    check_choice("task", task, TASKS)
    cls: Any = TASKS[task]
    for_stream, for_call = (
        {name: options.pop(name) for name in inspect.signature(method).parameters & options.keys()}
        for method in (cls.stream, cls.__call__)
    )
    for_stream |= {name: options.pop(name) for name in cls.more_keywords if name in options}
    if not isinstance(model, LoadedModel):
        model = cls.load(model, **options)
    elif options:
        raise UserError(f"The model is loaded already, so pass {', '.join(options)} to load.")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Tokenizer.load(tokenizer)
    if tokenizer is not None:
        if not isinstance(tokenizer, Tokenizer):
            raise UserError(
                f"tokenizer must be a flaxmodels.Tokenizer, not {type(tokenizer).__name__}."
            )
        model = dataclasses.replace(model, tokenizer=tokenizer)
    pipe = cls(model, batch_tokens)
    pipe.defaults = for_stream | for_call
    pipe.stream = functools.partial(pipe.stream, **for_stream)
    return pipe
