"""Rotary position embeddings, in split halves, with transformers' kinds of scaling.

Frequencies are worked out on the host in float32, step by step as PyTorch rounds them: one bit of
difference in a frequency becomes 2e-4 at far positions.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from flaxmodels.ops.matmul import PROJECTIONS

Rope = Mapping[str, Any]


class Rotation(NamedTuple):
    """Float32 tables [batch or 1, time, head_dim / 2]."""

    cos: jax.Array
    sin: jax.Array


def rotation(
    rope: Rope,
    head_dim: int,
    max_length: int,
    positions: jax.Array,
    text_lengths: Callable[[], jax.Array],
) -> Rotation:
    """Returns the tables for `positions` [batch or 1, time] under a layer type's `rope`.

    `text_lengths()` gives the length of each token's text, which dynamic and longrope go by.
    """
    kind = rope["rope_type"]
    powers = (rope["rope_theta"] ** _exponents(head_dim).astype(np.float64)).astype(np.float32)
    original_length = rope.get("original_max_position_embeddings") or max_length
    factor = rope.get("factor") or (max_length / original_length if kind in _STRETCHED else 1.0)
    frequencies: np.ndarray | jax.Array
    match kind:
        case "default":
            frequencies = 1 / powers
        case "linear":
            frequencies = 1 / powers / factor
        case "proportional":
            turning = int(rope.get("partial_rotary_factor", 1.0) * head_dim // 2)
            frequencies = np.where(np.arange(head_dim // 2) < turning, 1 / powers / factor, 0)
        case "llama3":
            frequencies = _llama3(rope, 1 / powers)
        case "yarn":
            frequencies = _yarn(rope, powers, factor)
        case "longrope":
            short, long = (np.float32(rope[f"{size}_factor"]) for size in ("short", "long"))
            is_long = text_lengths()[..., None] > original_length
            frequencies = jnp.where(is_long, 1 / (long * powers), 1 / (short * powers))
        case "dynamic":
            lengths = jnp.maximum(text_lengths()[..., None], max_length)
            stretch = (factor * lengths / max_length - (factor - 1)) ** (head_dim / (head_dim - 2))
            stretched = 1 / (rope["rope_theta"] * stretch) ** _exponents(head_dim)
            frequencies = jnp.where(lengths > max_length, stretched, 1 / powers)
    angles = positions[..., None].astype(jnp.float32) * frequencies
    gain = _gain(rope, factor) if kind in _STRETCHED else 1.0
    return Rotation(jnp.cos(angles) * gain, jnp.sin(angles) * gain)


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates [..., head_dim] by tables [..., head_dim / 2]."""
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def apply_rope(x: jax.Array, tables: Rotation) -> jax.Array:
    """Rotates each head of `x` [batch, time, heads, head_dim], in float32."""
    cos, sin = (table[:, :, None] for table in tables)
    rotated = rotate(x.astype(jnp.float32), cos, sin).astype(x.dtype)
    # Kept in place of the projection, this need not be rotated again in the backward pass.
    return checkpoint_name(rotated, PROJECTIONS)


# The kinds that stretch an original context, and make up for it with a gain on the tables.
_STRETCHED = ("yarn", "longrope")


def _exponents(head_dim: int) -> np.ndarray:
    return np.arange(0, head_dim, 2, dtype=np.float32) / head_dim


def _llama3(rope: Rope, frequencies: np.ndarray) -> np.ndarray:
    """Slows the long waves by `factor`, keeps the short ones, and blends those between."""
    low, high, factor = rope["low_freq_factor"], rope["high_freq_factor"], rope["factor"]
    # PyTorch divides a number by a tensor as a product with the reciprocal.
    wavelengths = 1 / frequencies * (2 * math.pi)
    turns = 1 / wavelengths * rope["original_max_position_embeddings"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else turns > low
    return ((1 - kept) * frequencies / factor + kept * frequencies).astype(np.float32)


def _yarn(rope: Rope, powers: np.ndarray, factor: float) -> np.ndarray:
    """Blends by channel, between those that turn `beta_fast` and `beta_slow` times in a context."""

    def channel(turns: float) -> float:
        power = rope["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return len(powers) * math.log(power) / math.log(rope["rope_theta"])

    first = max(math.floor(channel(rope.get("beta_fast") or 32)), 0)
    last = min(math.ceil(channel(rope.get("beta_slow") or 1)), 2 * len(powers) - 1)
    ramp = (np.arange(len(powers), dtype=np.float32) - first) / (last - first or 0.001)
    kept = 1 - np.clip(ramp, 0, 1)
    return 1 / (factor * powers) * (1 - kept) + 1 / powers * kept


def _gain(rope: Rope, factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    stretch = math.log(max(factor, 1))
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + stretch / math.log(rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (0.1 * rope["mscale"] * stretch + 1) / (0.1 * rope["mscale_all_dim"] * stretch + 1)
    return 0.1 * stretch + 1
