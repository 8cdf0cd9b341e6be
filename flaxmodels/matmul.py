"""The one matmul: our rules of precision, in the form that each platform runs fastest."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flaxmodels.hardware import target_device


def matmul(
    product: Callable[..., jax.Array],
    x: jax.Array,
    y: jax.Array,
    dtype: DTypeLike,
    output_dtype: DTypeLike,
) -> jax.Array:
    """A `product` such as `jnp.dot`, of operands in `dtype`. float32 is float32 everywhere."""
    x, y = x.astype(dtype), y.astype(dtype)
    precision = "highest" if x.dtype == jnp.float32 else None
    written = output_dtype
    if target_device().platform == "cpu":
        # The CPU's fast matmuls write float32, and read it too if it lacks bfloat16 instructions.
        written = jnp.float32
        if x.dtype != jnp.bfloat16 or not _cpu_multiplies_bfloat16():
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    return product(x, y, precision=precision, preferred_element_type=written).astype(output_dtype)


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    features = Path("/proc/cpuinfo")
    return features.exists() and "bf16" in features.read_text()
