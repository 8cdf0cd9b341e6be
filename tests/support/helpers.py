"""Tiny models that hide no faults, here and in transformers, and a way to compare with them.

The models have random norms and biases, attention scores far from uniform, and a window (radius 4)
shorter than `tiny_batch`'s rows. What needs torch skips where it is absent.
"""

from copy import deepcopy

import jax
import numpy as np
import pytest

from flaxmodels import models
from flaxmodels.configs import config_from_dict

FAMILIES = ("ultrabert", "modernbert")
DECODERS = ("gemma2", "gemma3_text", "llama")
ENCODER_HEADS = tuple(head for head in models.HEADS if head != "causal-lm")
VOCAB_SIZE = 61

# What a projection multiplies the size of its input by. 0.02 at a width of 768 is 0.55.
_GAIN = 1.25
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FAMILY_SHAPE = {
    "ultrabert": {"num_hidden_layers": 3, "sliding_window": 4, "prediction_head_size": 24},
    "modernbert": {
        "num_hidden_layers": 3,
        "local_attention": 8,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    # The caps are low enough to bite, and the queries' scale is not that of the head size.
    "gemma2": {
        "num_hidden_layers": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "query_pre_attn_scalar": 6,
        "sliding_window": 8,
        "attn_logit_softcapping": 5.0,
        "final_logit_softcapping": 4.0,
    },
    # Layer 1 is global, and has a RoPE of its own.
    "gemma3_text": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "query_pre_attn_scalar": 6,
        "sliding_window": 8,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "llama": {"num_hidden_layers": 2, "num_key_value_heads": 2},
}
_VISION_SHAPE = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "image_size": 4,
    "patch_size": 2,
}
_IRREGULAR_NAMES = {
    "Gemma3ForCausalLM": "Gemma3ForConditionalGeneration",
    "Gemma3TextForCausalLM": "Gemma3ForCausalLM",
}


def tiny_settings(family, **overrides):
    """Returns a tiny model's config.json. "gemma3" is "gemma3_text" with a vision tower."""
    if family == "gemma3":
        halves = {"text_config": tiny_settings("gemma3_text"), "vision_config": _VISION_SHAPE}
        return {"model_type": family, **halves, "mm_tokens_per_image": 1, **overrides}
    return {"model_type": family, **_SHAPE, **_FAMILY_SHAPE[family], **overrides}


def tiny_model(family, head="masked-lm", *, seed=0, dtype="float32", **overrides):
    """Returns one of our modules and random parameters for it, without torch."""
    config = config_from_dict(tiny_settings(family, **overrides))
    model = models.model_class(config, head)(config, dtype)
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        return _draw(rng, leaf.shape, path[-1].key == "scale", config, _GAIN)

    return model, jax.tree_util.tree_map_with_path(draw, models.param_shapes(model))


def tiny_torch_model(family, head="masked-lm", *, seed=0, **overrides):
    """Returns a tiny transformers model with eager attention, in eval mode."""
    return torch_model(tiny_settings(family, **overrides), head, seed=seed)


def torch_model(settings, head, *, seed=0, gain=_GAIN):
    """Returns a transformers model with random weights, for the contents of a config.json."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")

    config = transformers.AutoConfig.for_model(**deepcopy(settings), attn_implementation="eager")
    name = type(config).__name__.removesuffix("Config") + models.HEADS[head]
    name = _IRREGULAR_NAMES.get(name, name)
    config.architectures = [name]
    model = getattr(transformers, name)(config).eval()
    config = config.get_text_config()
    rng = np.random.default_rng(seed)
    for name, weight in model.named_parameters():
        is_scale = name.endswith("norm.weight")
        weight.data = torch.from_numpy(_draw(rng, weight.shape, is_scale, config, gain))
    return model


def tiny_batch(lengths=(23, 14), *, seed=0):
    """Returns `input_ids` and `attention_mask`, padded on the right. Id 0 is also a real token."""
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(seed).integers(1, VOCAB_SIZE, mask.shape)
    ids[:, 0] = 0
    return {"input_ids": ids * mask, "attention_mask": mask.astype(np.int64)}


def assert_close(actual, expected, tolerance=1e-5, *, name=""):
    """Asserts equal shapes, and every error within `tolerance` of the largest expected value."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert actual.shape == expected.shape, name
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False, err_msg=name)


def to_numpy(array):
    """Returns a torch tensor or any array as a NumPy array of float64."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().double()
    return np.asarray(array).astype(np.float64)


def _draw(rng, shape, is_scale, config, gain):
    noise = rng.standard_normal(tuple(shape), dtype=np.float32)
    unit_scale = 0 if "gemma" in config.model_type else 1  # Gemma stores its scales less 1.
    return unit_scale + 0.3 * noise if is_scale else gain * config.hidden_size**-0.5 * noise
