"""Frozen dataclasses that describe models and runs."""

from collections.abc import Mapping
from typing import Any

from flaxmodels.configs.decoder import DecoderConfig
from flaxmodels.configs.gemma2 import Gemma2Config
from flaxmodels.configs.llama import LlamaConfig
from flaxmodels.configs.model import ModelConfig
from flaxmodels.configs.modernbert import ModernBertConfig
from flaxmodels.configs.ultrabert import UltrabertConfig
from flaxmodels.errors import UserError

__all__ = [
    "DecoderConfig",
    "Gemma2Config",
    "LlamaConfig",
    "ModelConfig",
    "ModernBertConfig",
    "UltrabertConfig",
    "config_class",
    "config_from_dict",
]

FAMILIES: dict[str, type[ModelConfig]] = {
    family.model_type: family
    for family in (UltrabertConfig, ModernBertConfig, Gemma2Config, LlamaConfig)
}


def config_class(model_type: object) -> type[ModelConfig]:
    """The config class for the `model_type` of a config.json."""
    if not (isinstance(model_type, str) and model_type in FAMILIES):
        raise UserError(
            f"The config's model_type is {model_type!r:.60}; supported are {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def config_from_dict(data: Mapping[str, Any], /, **overrides: Any) -> ModelConfig:
    """The config that the contents of a config.json describe, with `overrides` applied."""
    return config_class(data.get("model_type")).from_dict(data, **overrides)
