"""The config that a model is cut to."""

import dataclasses
import os
from collections.abc import Mapping

from flaxmodels.configs import ModelConfig
from flaxmodels.errors import UserError, check_choice
from flaxmodels.train.model_configs import described_config

_WIDTHS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "prediction_head_size",
)
# It only scales the scores, which the queries make up for.
_FREE = "query_pre_attn_scalar"
_FIXED = ("model_type", "num_hidden_layers", "vocab_size")
# The kinds in which a pair's frequency depends on nothing but its place in the head, as a share.
_THINNABLE_ROPES = ("default", "linear", "llama3")


def target_config(
    source: ModelConfig, to: ModelConfig | str | os.PathLike[str] | None, widths: Mapping[str, int]
) -> ModelConfig:
    """Returns `source` with the widths of `to`, and then with `widths`."""
    fields = {field.name for field in dataclasses.fields(source)}
    settable = [name for name in (*_WIDTHS, _FREE) if name in fields]
    for name in widths:
        check_choice(f"A width of {source.model_type}", name, settable)
    if to is None and not widths:
        raise UserError(f"Name a target, or set some of {', '.join(settable)}.")
    changes = {}
    if to is not None:
        like = to if isinstance(to, ModelConfig) else described_config(to)
        for name in _FIXED:
            if (wanted := getattr(like, name)) != (own := getattr(source, name)):
                raise UserError(
                    f"Pruning changes widths only, but the target's {name} is {wanted} and the "
                    f"model's {own}."
                )
        changes = {name: getattr(like, name) for name in settable}
    changes |= widths
    is_grouped = source.num_key_value_heads < source.num_attention_heads
    if "num_key_value_heads" in settable and "num_attention_heads" in widths and not is_grouped:
        heads = widths["num_attention_heads"]
        changes["num_key_value_heads"] = widths.get("num_key_value_heads", heads)
    target = source.replace(**changes)
    _check_is_cut(source, target)
    if target.hidden_size == source.hidden_size:
        return target
    epsilon = "rms_norm_eps" if "rms_norm_eps" in fields else "norm_eps"
    ratio = source.hidden_size / target.hidden_size
    return target.replace(**{epsilon: getattr(source, epsilon) * ratio})


def changed_widths(source: ModelConfig, target: ModelConfig) -> dict[str, tuple[int, int]]:
    """Returns each width that differs, as it is in `source` and in `target`."""
    pairs = {name: (getattr(source, name, 0), getattr(target, name, 0)) for name in _WIDTHS}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def heads_per_group(config: ModelConfig) -> int:
    """Returns how many query heads of `config` share their keys and values."""
    return config.num_attention_heads // config.num_key_value_heads


def _check_is_cut(source: ModelConfig, target: ModelConfig) -> None:
    for name, (before, after) in changed_widths(source, target).items():
        if after > before:
            raise UserError(f"Pruning cannot raise {name} from {before} to {after}.")
    if heads_per_group(target) > heads_per_group(source):
        raise UserError(
            f"A query head keeps its keys and values, so {target.num_key_value_heads} of "
            f"num_key_value_heads serve at most "
            f"{target.num_key_value_heads * heads_per_group(source)} of num_attention_heads."
        )
    if source.head_dim % target.head_dim:
        raise UserError(
            f"The head size must divide {source.head_dim}, for RoPE's remaining pairs to keep "
            f"their frequencies, but would be {target.head_dim}."
        )
    kinds = {source.rope(layer_type)["rope_type"] for layer_type in source.layer_types}
    if target.head_dim < source.head_dim and (others := kinds.difference(_THINNABLE_ROPES)):
        raise UserError(f"With {min(others)} RoPE, a smaller head would have other frequencies.")
