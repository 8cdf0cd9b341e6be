"""What a layer is told about one call of the model, and what it reports back."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
from flax import struct

from flaxmodels.attention import Window
from flaxmodels.layers.cache import Access, KeysAndValues
from flaxmodels.layers.rope import Rotation


class Aux(NamedTuple):
    """What attention returns beside its output: its probabilities if asked, and any new cache."""

    probabilities: jax.Array | None = None
    cache: KeysAndValues | None = None


@struct.dataclass
class Context:
    """Holds what is computed once a call for each layer type, outside the scan over the layers."""

    rotation: Rotation
    segment_ids: jax.Array | None
    window: Window = struct.field(pytree_node=False)
    backend: str = struct.field(pytree_node=False)
    deterministic: bool = struct.field(pytree_node=False, default=True)
    output_hidden_states: bool = struct.field(pytree_node=False, default=False)
    output_attentions: bool = struct.field(pytree_node=False, default=False)
    cache: Access | None = None


Contexts = Mapping[str, Context]  # By layer type.
