"""Model FLOPs for a token, forward and backward: as the band needs them, and without remat."""

import math

import jax

from flaxmodels.configs import ModelConfig
from flaxmodels.models import Model, param_shapes
from flaxmodels.models.params import Params
from flaxmodels.sharding import path_names


def matmul_flops(shapes: Params) -> float:
    """Returns the FLOPs of passing through each kernel in the tree of `shapes`."""
    leaves = jax.tree.leaves_with_path(shapes)
    return 6.0 * sum(math.prod(x.shape) for path, x in leaves if path_names(path)[-1] == "kernel")


def transformer_flops(config: ModelConfig, shapes: Params, length: int) -> float:
    """Returns the FLOPs of the layers of `config` and `shapes`, in documents of `length` tokens."""
    keys = sum(_mean_keys(config.window(kind), length) for kind in config.layer_types)
    return matmul_flops(shapes) + 12 * keys * config.num_attention_heads * config.head_dim


def language_model_flops(model: Model, length: int, target_share: float) -> float:
    """Returns the FLOPs of `model` at `length`, with its head on `target_share` of the tokens."""
    config, shapes = model.config, param_shapes(model)
    head = matmul_flops(shapes.get("head", {})) + 6 * config.vocab_size * config.hidden_size
    return transformer_flops(config, shapes["model"], length) + target_share * head


def _mean_keys(window: tuple[int | None, int | None], length: int) -> float:
    reaches = [length - 1 if reach is None else min(reach, length - 1) for reach in window]
    return 1 + sum(reach - reach * (reach + 1) / (2 * length) for reach in reaches)
