"""The models, as linen modules under transformers' class names."""

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.errors import UserError
from flaxmodels.models.encoder import Model
from flaxmodels.models.gemma2 import (
    Gemma2ForCausalLM,
    Gemma2ForSequenceClassification,
    Gemma2ForTokenClassification,
    Gemma2Model,
)
from flaxmodels.models.llama import (
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    LlamaForTokenClassification,
    LlamaModel,
)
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
    "Gemma2ForCausalLM",
    "Gemma2ForSequenceClassification",
    "Gemma2ForTokenClassification",
    "Gemma2Model",
    "LlamaForCausalLM",
    "LlamaForSequenceClassification",
    "LlamaForTokenClassification",
    "LlamaModel",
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
    "family_heads",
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
    "causal-lm": "ForCausalLM",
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
    "gemma2": (
        Gemma2Model,
        Gemma2ForCausalLM,
        Gemma2ForSequenceClassification,
        Gemma2ForTokenClassification,
    ),
    "llama": (
        LlamaModel,
        LlamaForCausalLM,
        LlamaForSequenceClassification,
        LlamaForTokenClassification,
    ),
}


def head_of(class_name: str) -> str | None:
    """The head of a class, or of an entry of a config's `architectures`; None if we lack it."""
    return next((head for head, ending in HEADS.items() if class_name.endswith(ending)), None)


def family_heads(config: ModelConfig) -> dict[str, type[Model]]:
    """The heads that the config's family has, each with its class."""
    return {str(head_of(cls.__name__)): cls for cls in _CLASSES[config.model_type]}


def model_class(config: ModelConfig, head: str) -> type[Model]:
    """The class of the config's family that has the named head."""
    classes = family_heads(config)
    if head not in classes:
        raise UserError(
            f"For {config.model_type}, head is one of {', '.join(classes)}, not {head!r}."
        )
    return classes[head]
