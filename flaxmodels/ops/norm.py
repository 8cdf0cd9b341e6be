"""The arithmetic of RMS and layer norms, in operations that our GPU kernels can lower too."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

# The name under which a norm offers its result to a remat policy.
NORMED = "normed"

_LEAST_SCALE = 2.0**-40


@dataclasses.dataclass(frozen=True)
class Normalization:
    """Brings the last axis to a mean square of 1, and if `centered` a mean of 0, then scales it."""

    epsilon: float
    centered: bool

    def __call__(self, x: jax.Array, scale: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        """Returns the result, and each row's gain: the reciprocal of its root mean square."""
        x = self.center(x)
        gain = lax.rsqrt(_mean(lax.square(x)) + self.epsilon)
        return x * (_spread(gain, x) * scale), gain

    def center(self, x: jax.Array) -> jax.Array:
        """Subtracts each row's mean, in a layer norm."""
        return x - _spread(_mean(x), x) if self.centered else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def norm_to_bfloat16(normalize: Normalization, x: jax.Array, scale: jax.Array) -> jax.Array:
    """Normalizes float32 `x`. The backward pass reads the result, and so `x` need not be kept.

    The result is half the size of `x`, and the next projection keeps it in any case.
    """
    # With the scale applied last, a GPU's compiler reads `x` once.
    return (normalize(x, 1.0)[0] * scale).astype(jnp.bfloat16)


@norm_to_bfloat16.defjvp
def _norm_and_tangent(normalize: Normalization, primals: tuple, tangents: tuple) -> tuple:
    x, scale = primals[0], invertible(primals[1])
    normed, gain = normalize(x, scale)
    # Without the barrier, the compiler skips the rounding by keeping `x` after all.
    normed = lax.optimization_barrier(normed.astype(jnp.bfloat16))
    normed, gain = checkpoint_name((normed, gain), NORMED)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(d_x: jax.Array, d_scale: jax.Array) -> jax.Array:
        unit = normed / scale
        d_unit = normalize.center(d_x) * gain[..., None]
        d_unit -= unit * _mean(unit * d_unit)[..., None]
        return (d_unit * scale + unit * d_scale).astype(normed.dtype)

    return normed, tangent(*tangents)


def invertible(scale: jax.Array) -> jax.Array:
    """Replaces a scale of 0 with a tiny one, so that a norm's result can be divided by it."""
    return jnp.where(jnp.abs(scale) < _LEAST_SCALE, _LEAST_SCALE, scale)


def _mean(x: jax.Array) -> jax.Array:
    return x.sum(-1) * (1 / x.shape[-1])


def _spread(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, range(like.ndim - 1))
