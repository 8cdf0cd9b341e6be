"""Frozen dataclasses that describe models and runs."""

from collections.abc import Mapping
from typing import Any

from flaxmodels.configs.decoder import DecoderConfig
from flaxmodels.configs.gemma2 import Gemma2Config
from flaxmodels.configs.gemma3 import Gemma3TextConfig
from flaxmodels.configs.llama import LlamaConfig
from flaxmodels.configs.model import ModelConfig
from flaxmodels.configs.modernbert import ModernBertConfig
from flaxmodels.configs.ultrabert import UltrabertConfig
from flaxmodels.errors import UserError

__all__ = [
    "DecoderConfig",
    "Gemma2Config",
    "Gemma3TextConfig",
    "LlamaConfig",
    "ModelConfig",
    "ModernBertConfig",
    "UltrabertConfig",
    "config_class",
    "config_from_dict",
]

FAMILIES: dict[str, type[ModelConfig]] = {
    family.model_type: family
    for family in (UltrabertConfig, ModernBertConfig, Gemma2Config, Gemma3TextConfig, LlamaConfig)
}


def config_class(model_type: object) -> type[ModelConfig]:
    """Returns the config class that reads a config.json.

    Args:
        model_type: the file's `model_type`. For a multimodal model's, the class is the text half's.
    """
    multimodal = {cls.multimodal_type: cls for cls in FAMILIES.values() if cls.multimodal_type}
    classes = FAMILIES | {name: cls for name, cls in multimodal.items() if name not in FAMILIES}
    if not (isinstance(model_type, str) and model_type in classes):
        raise UserError(
            f"The config's model_type is {model_type!r:.60}; supported are {', '.join(classes)}."
        )
    return classes[model_type]


def config_from_dict(data: Mapping[str, Any], /, **overrides: Any) -> ModelConfig:
    """Returns the config that a config.json describes.

    Args:
        data: the contents of the file.
        **overrides: keys to change, as `ModelConfig.replace` does.
    """
    return config_class(data.get("model_type")).from_dict(data, **overrides)
