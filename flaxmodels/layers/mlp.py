"""The gated MLP: SwiGLU, GeGLU and their kin."""

import functools

import flax.linen as nn
import jax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.configs import ModelConfig
from flaxmodels.layers import fused
from flaxmodels.layers.activations import activate
from flaxmodels.layers.context import Context
from flaxmodels.layers.linear import Dense
from flaxmodels.sharding import constrain


class GatedMLP(nn.Module):
    """Computes down(activation(gate(x)) * up(x)), on [batch, time, hidden]."""

    config: ModelConfig
    dtype: DTypeLike
    input_init: Initializer
    output_init: Initializer
    activation: str
    dropout_rate: float = 0.0
    output_dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        dense = functools.partial(Dense, dtype=self.dtype, use_bias=self.config.mlp_bias)
        gate_proj, up_proj = (
            dense((self.config.intermediate_size,), kernel_init=self.input_init, name=name)
            for name in ("gate_proj", "up_proj")
        )
        down_proj = dense(
            x.shape[-1:],
            kernel_init=self.output_init,
            output_dtype=self.output_dtype,
            name="down_proj",
        )

        if context.deterministic or not self.dropout_rate:
            output = fused.gated_mlp(x, self.activation, (gate_proj, up_proj, down_proj), context)
            if output is not None:
                return output
        hidden = _gated(self.activation, gate_proj(x), up_proj(x))
        hidden = constrain(hidden, "batch", "time", "mlp")
        return down_proj(nn.Dropout(self.dropout_rate)(hidden, context.deterministic))


# Only the products are kept for the backward pass, not their float32 successors.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
def _gated(activation: str, gate: jax.Array, up: jax.Array) -> jax.Array:
    return (activate(activation, gate) * up).astype(up.dtype)
