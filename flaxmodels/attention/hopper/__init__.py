"""Flash attention for Hopper GPUs in Pallas Mosaic GPU, visiting only the blocks that matter."""

import re

import jax
import jax.numpy as jnp

from flaxmodels.attention.spec import Spec
from flaxmodels.hardware import target_device

HEAD_SIZES = (64, 128, 256)
OLDEST_JAX = (0, 11, 2)


def unsupported(query: jax.Array, key: jax.Array, spec: Spec) -> str | None:
    """Why the kernel cannot serve this call, or None if it can."""
    if not re.match(r"NVIDIA G?H(100|200|800|20)\b", target_device().device_kind):
        return "it needs a Hopper GPU, such as an H100"
    if jax.__version_info__ < OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, OLDEST_JAX))} or later"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return "it takes bfloat16 and float16 only"
    if query.shape[-1] not in HEAD_SIZES:
        return f"it takes the head sizes {HEAD_SIZES} only"
    if spec.dropout_rate:
        return "it has no dropout"
    if spec.has_positions:
        return "its window cannot follow given positions"
    return None


def attend(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    # Importing Mosaic GPU takes time that other platforms should not spend.
    from flaxmodels.attention.hopper import launch

    return launch.attend(query, key, value, spec)
