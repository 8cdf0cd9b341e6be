"""The gated MLP: SwiGLU, GeGLU and their kin."""

import functools

import flax.linen as nn
import jax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.configs import ModelConfig
from flaxmodels.layers.activations import activate
from flaxmodels.layers.linear import Dense
from flaxmodels.sharding import constrain


class GatedMLP(nn.Module):
    """down(activation(gate(x)) * up(x)), on [batch, time, hidden]."""

    config: ModelConfig
    dtype: DTypeLike
    input_init: Initializer
    output_init: Initializer
    activation: str
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, deterministic: bool) -> jax.Array:
        dense = functools.partial(Dense, dtype=self.dtype, use_bias=self.config.mlp_bias)
        gate, up = (
            dense((self.config.intermediate_size,), kernel_init=self.input_init, name=name)(x)
            for name in ("gate_proj", "up_proj")
        )
        hidden = constrain(activate(self.activation, gate) * up, "batch", "time", "mlp")
        hidden = nn.Dropout(self.dropout_rate)(hidden, deterministic)
        return dense(x.shape[-1:], kernel_init=self.output_init, name="down_proj")(hidden)
