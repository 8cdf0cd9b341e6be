"""What a layer is told about one call of the model, and what it reports back."""

from typing import NamedTuple

import jax
from flax import struct

from flaxmodels.attention import Window
from flaxmodels.attention.backends import WITH_OUR_KERNELS
from flaxmodels.layers.rope import Rotation


class Record(NamedTuple):
    """One layer's output and attention probabilities, where the caller asked for them."""

    hidden_state: jax.Array | None
    attention: jax.Array | None


@struct.dataclass
class Context:
    """Built once a call for each layer type, outside the scan over the layers."""

    rotation: Rotation
    segment_ids: jax.Array | None
    window: Window = struct.field(pytree_node=False)
    backend: str = struct.field(pytree_node=False)
    deterministic: bool = struct.field(pytree_node=False)
    output_hidden_states: bool = struct.field(pytree_node=False)
    output_attentions: bool = struct.field(pytree_node=False)

    @property
    def allows_kernels(self) -> bool:
        """The attention back end decides on our GPU kernels for the other parts too."""
        return self.backend in WITH_OUR_KERNELS

    def record(self, hidden_state: jax.Array, attention: jax.Array | None) -> Record:
        return Record(hidden_state if self.output_hidden_states else None, attention)
