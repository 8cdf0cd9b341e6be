"""Llama's config."""

import dataclasses
from typing import ClassVar

from flaxmodels.configs.decoder import SingleRopeConfig
from flaxmodels.configs.fields import FULL, Activation, Count, Depth, LayerType, Width


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(SingleRopeConfig):
    """Every layer is global. The defaults are transformers'."""

    model_type: ClassVar[str] = "llama"
    layer_types: ClassVar[tuple[LayerType, ...]] = ()  # type: ignore[misc]

    vocab_size: Count = 32_000
    hidden_size: Width = 4096
    intermediate_size: Width = 11_008
    num_hidden_layers: Depth = 32
    num_attention_heads: Width = 32
    num_key_value_heads: Width = None  # type: ignore[assignment]
    head_dim: Width = None  # type: ignore[assignment]
    hidden_act: Activation = "silu"
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    def _default_layer_types(self) -> tuple[str, ...]:
        return (FULL,) * self.num_hidden_layers
