"""Splash attention, JAX's Pallas kernel for TPUs, on one device's share of a call."""

import jax
import jax.numpy as jnp

from flaxmodels.ops.mask import Spec
from flaxmodels.ops.tpu.generations import compiler_options
from flaxmodels.ops.tpu.tiling import choose_tiling, configured

__all__ = ["attend", "compiler_options", "configured", "unsupported"]


def unsupported(query: jax.Array, key: jax.Array, spec: Spec) -> str | None:
    """Returns why splash cannot serve the call, if it cannot."""
    if query.dtype != jnp.bfloat16:
        return f"it multiplies in bfloat16, not {query.dtype}"
    if query.shape[3] not in (64, 128, 256):
        return f"it takes head sizes of 64, 128 and 256, not {query.shape[3]}"
    if jax.typeof(query).manual_axis_type.varying:
        return "it cannot run within a shard_map that checks how values vary"
    if spec.dropout_rng is not None:
        return "it has no dropout"
    if spec.has_positions:
        return "its window follows the order of the tokens, not given positions"
    return None


def attend(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    """Returns the attention output, from the blocks that the window and the segments allow."""
    # Pallas is slow to import, and every platform imports this package for its compiler options.
    from flaxmodels.ops.tpu import launch

    return launch.attend(query, key, value, spec, choose_tiling(query, key, spec))
