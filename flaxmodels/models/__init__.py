"""The models, as linen modules under transformers' class names."""

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.errors import UserError
from flaxmodels.models.encoder import Model
from flaxmodels.models.modernbert import (
    ModernBertForMaskedLM,
    ModernBertForQuestionAnswering,
    ModernBertForSequenceClassification,
    ModernBertForTokenClassification,
    ModernBertModel,
)
from flaxmodels.models.params import init_params, layer_params, param_shapes
from flaxmodels.models.ultrabert import (
    UltrabertForMaskedLM,
    UltrabertForQuestionAnswering,
    UltrabertForSequenceClassification,
    UltrabertForTokenClassification,
    UltrabertModel,
)

__all__ = [
    "HEADS",
    "Model",
    "ModernBertForMaskedLM",
    "ModernBertForQuestionAnswering",
    "ModernBertForSequenceClassification",
    "ModernBertForTokenClassification",
    "ModernBertModel",
    "UltrabertForMaskedLM",
    "UltrabertForQuestionAnswering",
    "UltrabertForSequenceClassification",
    "UltrabertForTokenClassification",
    "UltrabertModel",
    "head_of",
    "init_params",
    "layer_params",
    "model_class",
    "param_shapes",
]

# The name of each head, and how the names of its classes end.
HEADS = {
    "none": "Model",
    "masked-lm": "ForMaskedLM",
    "sequence-classification": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
}

_CLASSES: dict[str, tuple[type[Model], ...]] = {
    "ultrabert": (
        UltrabertModel,
        UltrabertForMaskedLM,
        UltrabertForSequenceClassification,
        UltrabertForTokenClassification,
        UltrabertForQuestionAnswering,
    ),
    "modernbert": (
        ModernBertModel,
        ModernBertForMaskedLM,
        ModernBertForSequenceClassification,
        ModernBertForTokenClassification,
        ModernBertForQuestionAnswering,
    ),
}


def head_of(class_name: str) -> str | None:
    """The head of a class, or of an entry of a config's `architectures`; None if we lack it."""
    return next((head for head, ending in HEADS.items() if class_name.endswith(ending)), None)


def model_class(config: ModelConfig, head: str) -> type[Model]:
    """The class of the config's family that has the named head."""
    classes = {head_of(cls.__name__): cls for cls in _CLASSES[config.model_type]}
    if head not in classes:
        raise UserError(f"head is one of {', '.join(map(str, classes))}, not {head!r}.")
    return classes[head]
