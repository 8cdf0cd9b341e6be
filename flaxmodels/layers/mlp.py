"""The gated MLP: SwiGLU, GeGLU and their kin."""

import functools

import flax.linen as nn
import jax
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.configs import ModelConfig
from flaxmodels.layers.activations import KERNEL_ACTIVATIONS, activate
from flaxmodels.layers.context import Context
from flaxmodels.layers.linear import Dense
from flaxmodels.layers.paired import Finish, project_pair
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
    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        dense = functools.partial(Dense, dtype=self.dtype, use_bias=self.config.mlp_bias)
        gate_proj, up_proj = (
            dense((self.config.intermediate_size,), kernel_init=self.input_init, name=name)
            for name in ("gate_proj", "up_proj")
        )
        (hidden,) = project_pair(
            x,
            (gate_proj, up_proj),
            Finish(lambda gate, up: [activate(self.activation, gate) * up], is_linear=False),
            may_fuse=context.allows_kernels and self.activation in KERNEL_ACTIVATIONS,
        )
        hidden = constrain(hidden, "batch", "time", "mlp")
        hidden = nn.Dropout(self.dropout_rate)(hidden, context.deterministic)
        return dense(x.shape[-1:], kernel_init=self.output_init, name="down_proj")(hidden)
