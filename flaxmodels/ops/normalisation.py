"""The arithmetic of RMS and layer norms, in operations that our GPU kernels can lower too."""

import dataclasses

import jax
from jax import lax


@dataclasses.dataclass(frozen=True)
class Normalisation:
    """Brings the last axis to a mean square of 1, and if `centred` a mean of 0, then scales it."""

    epsilon: float
    centred: bool

    def __call__(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        x = self._centre(x)
        return x * (self._gain(x) * scale)

    def backward(self, x: jax.Array, d_unit: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The result before its scale, and the gradient of `x`. Kernels cannot use `jax.vjp`."""
        x = self._centre(x)
        gain = self._gain(x)
        unit = x * gain
        return unit, gain * (self._centre(d_unit) - unit * _spread(_mean(d_unit * unit), x))

    def _gain(self, x: jax.Array) -> jax.Array:
        return _spread(lax.rsqrt(_mean(lax.square(x)) + self.epsilon), x)

    def _centre(self, x: jax.Array) -> jax.Array:
        return x - _spread(_mean(x), x) if self.centred else x


def _mean(x: jax.Array) -> jax.Array:
    return x.sum(-1) * (1 / x.shape[-1])


def _spread(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, range(like.ndim - 1))
