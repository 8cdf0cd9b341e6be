"""What a layer is told about one call of the model, and what it reports back."""

from typing import NamedTuple

import jax
from flax import struct

from flaxmodels.attention import Window
from flaxmodels.layers.cache import Access, Store
from flaxmodels.layers.rope import Rotation


class Record(NamedTuple):
    """One layer's output and attention probabilities if asked for, and any cache's new store."""

    hidden_state: jax.Array | None = None
    attention: jax.Array | None = None
    store: Store | None = None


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
    cache: Access | None = None

    def record(self, hidden_state: jax.Array, of_attention: Record) -> Record:
        """The layer's record, from its output and the record of its attention."""
        kept = hidden_state if self.output_hidden_states else None
        return of_attention._replace(hidden_state=kept)
