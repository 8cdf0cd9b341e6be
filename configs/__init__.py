"""Frozen dataclasses that describe models and runs."""

from collections.abc import Mapping
from typing import Any

from flaxmodels.configs.decoder import DecoderConfig
from flaxmodels.configs.errors import UserError
from flaxmodels.configs.gemma2 import Gemma2Config
from flaxmodels.configs.llama import LlamaConfig
from flaxmodels.configs.model import ModelConfig
from flaxmodels.configs.modernbert import ModernBertConfig
from flaxmodels.configs.ultrabert import UltrabertConfig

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

_FAMILIES: tuple[type[ModelConfig], ...] = (
    UltrabertConfig,
    ModernBertConfig,
    Gemma2Config,
    LlamaConfig,
)


def config_class(model_type: object) -> type[ModelConfig]:
    """The config class for the `model_type` of a config.json."""
    for family in _FAMILIES:
        if family.model_type == model_type:
            return family
    supported = ", ".join(family.model_type for family in _FAMILIES)
    raise UserError(f"The config's model_type is {model_type!r}; supported are {supported}.")


def config_from_dict(data: Mapping[str, Any], **overrides: Any) -> ModelConfig:
    """The config that the contents of a config.json describe, with `overrides` applied."""
    return config_class(data.get("model_type")).from_dict(data, **overrides)
