"""RMS norm and layer norm, in float32 whatever they read and write."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flaxmodels.layers.context import Context
from flaxmodels.layers.fusion import can_fuse, on_own_rows
from flaxmodels.ops.normalisation import Normalisation


class Norm(nn.Module):
    """Normalises the last axis. `centred` makes it a layer norm, and otherwise it is RMS norm.

    The result is multiplied by `scale_offset + scale`. Gemma stores its scales less 1.
    """

    epsilon: float
    dtype: DTypeLike
    centred: bool = False
    use_bias: bool = False
    scale_offset: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.initializers.constant(1 - self.scale_offset)
        scale = self._with_offset(self.param("scale", init, x.shape[-1:]))
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:]) if self.use_bias else None

        # Only `x` is kept for the backward pass: the rest is cheaper to redo than to store.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def norm(x: jax.Array) -> jax.Array:
            y = self._normalise(x.astype(jnp.float32), scale)
            return (y if bias is None else y + bias).astype(self.dtype)

        return norm(x)

    def on_stream(
        self, x: jax.Array, update: jax.Array | None, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        """The residual stream `x` [batch, time, hidden] with any `update` added, and its norm."""
        if not (context.allows_kernels and can_fuse(self, x) and self._fits_kernel(x)):
            x = x if update is None else x + update
            return x, self(x)
        from flaxmodels.ops.hopper.norm import add_and_norm

        def on_rows(rows: list, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
            return add_and_norm(self._normalise, self.dtype, *rows, scale)

        scale = self._with_offset(self.get_variable("params", "scale"))
        x, normed = on_own_rows(on_rows, [x, update], scale)
        return x, normed

    @nn.nowrap
    def _with_offset(self, scale: jax.Array) -> jax.Array:
        return scale.astype(jnp.float32) + self.scale_offset if self.scale_offset else scale

    @nn.nowrap
    def _fits_kernel(self, x: jax.Array) -> bool:
        from flaxmodels.ops.hopper.norm import ROWS, WIDEST, WIDTH_STEP

        _, length, width = x.shape
        return not self.use_bias and length % ROWS == width % WIDTH_STEP == 0 and width <= WIDEST

    @property
    def _normalise(self) -> Normalisation:
        return Normalisation(self.epsilon, self.centred)
