"""Our Pallas Mosaic GPU kernels for Hopper GPUs. Only this file is imported on other platforms."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flaxmodels.ops.device import compute_capability

OLDEST_JAX = (0, 11, 2)


def unavailable(dtype: DTypeLike) -> str | None:
    """Returns why no kernel of this package can run here on `dtype`, or None if they can."""
    if compute_capability() != (9, 0):
        return "it needs a Hopper GPU, such as an H100"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, OLDEST_JAX))} or later"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return "it takes bfloat16 and float16 only"
    return None
