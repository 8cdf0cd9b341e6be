"""Which class has which head, in each family."""

from flaxmodels.configs import FAMILIES, ModelConfig
from flaxmodels.convert.names import TABLES, NameTable
from flaxmodels.errors import UserError
from flaxmodels.models.transformer import Model

# The name of each head, and how the names of its classes end.
HEADS = {
    "none": "Model",
    "masked-lm": "ForMaskedLM",
    "causal-lm": "ForCausalLM",
    "sequence-classification": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
}

_CLASSES: dict[str, dict[str, type[Model]]] = {}


def register_family(
    config: type[ModelConfig], *classes: type[Model], names: NameTable | None = None
) -> None:
    """Lets a family's checkpoints load, save, verify and train.

    Args:
        config: its `model_type` is the one in the checkpoints' config.json.
        *classes: the transformer and each head, under transformers' class names.
        names: where PyTorch keeps each module, unless `TABLES` says so already.
    """
    heads = {head: cls for cls in classes if (head := head_of(cls.__name__))}
    if len(heads) != len(classes) or "none" not in heads:
        endings = ", ".join(HEADS.values())
        raise UserError(f"A family has a Model, and at most one class ending in each of {endings}.")
    if (table := names or TABLES.get(config.model_type)) is None:
        raise UserError(f"Give names, a NameTable for {config.model_type}.")
    FAMILIES[config.model_type], TABLES[config.model_type] = config, table
    _CLASSES[config.model_type] = heads


def head_of(class_name: str) -> str | None:
    """Returns the head that a class's name stands for, or None if we lack it."""
    return next((head for head, ending in HEADS.items() if class_name.endswith(ending)), None)


def family_heads(config: ModelConfig) -> dict[str, type[Model]]:
    """Returns the heads that the config's family has, each with its class."""
    return dict(_CLASSES[config.model_type])


def model_class(config: ModelConfig, head: str) -> type[Model]:
    """Returns the class of the config's family that has the named head."""
    classes = family_heads(config)
    if head not in classes:
        raise UserError(
            f"For {config.model_type}, head is one of {', '.join(classes)}, not {head!r}."
        )
    return classes[head]
