"""What every back end is asked to compute: who sees whom, and how scores are formed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

# How far a query sees to its (left, right), both inclusive; None is no limit.
Window = tuple[int | None, int | None]

PADDING = 0
# Beyond every position and segment id, with room in int32 to add a window.
FAR = 2**30

# The name under which back ends offer their output and log-sum-exp to a remat policy.
RESIDUALS = "attention_residuals"


@struct.dataclass
class Tokens:
    """What the mask knows of one side, queries or keys. Both fields are int32 [batch, time].

    Without `segment_ids` a row is one segment. Without `positions` token i is at position i.
    """

    segment_ids: jax.Array | None = None
    positions: jax.Array | None = None

    def filled(self, batch: int, length: int) -> "Tokens":
        """Returns the same tokens with both defaults written out."""
        segment_ids = 1 if self.segment_ids is None else self.segment_ids
        positions = jnp.arange(length) if self.positions is None else self.positions
        return Tokens(*(jnp.broadcast_to(x, (batch, length)) for x in (segment_ids, positions)))


class Spec(struct.PyTreeNode):
    """Everything about one attention call but the queries, keys and values."""

    queries: Tokens
    keys: Tokens
    window: Window = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)
    dropout_rate: float = struct.field(pytree_node=False, default=0.0)
    dropout_rng: jax.Array | None = None

    @property
    def has_positions(self) -> bool:
        """Returns whether the window follows given positions, as in a cache."""
        return self.queries.positions is not None or self.keys.positions is not None


# A back end: it maps queries, keys, values and their `Spec` to the output.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Spec], jax.Array]


def band_width(spec: Spec) -> int | None:
    """Returns how many keys beside its own a query may see, if the arrays' order bounds that."""
    left, right = spec.window
    return None if spec.has_positions or left is None or right is None else left + right


def visible(queries: Tokens, keys: Tokens, window: Window) -> jax.Array:
    """Returns the mask [..., queries, keys] of tokens [..., time]. A None masks nothing."""
    mask = jnp.ones((1, 1), bool)
    if queries.segment_ids is not None and keys.segment_ids is not None:
        own = queries.segment_ids[..., :, None]
        mask &= (own == keys.segment_ids[..., None, :]) & (own != PADDING)
    if queries.positions is not None and keys.positions is not None:
        ahead = keys.positions[..., None, :] - queries.positions[..., :, None]
        left, right = window
        if left is not None:
            mask &= ahead >= -left
        if right is not None:
            mask &= ahead <= right
    return mask


def pad_to_multiple(x: jax.Array, multiple: int) -> jax.Array:
    """Lengthens [batch, time, ...] with zeros, which as segment ids mean padding."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)])


def extremes(values: jax.Array, segment_ids: jax.Array, run: int) -> tuple[jax.Array, jax.Array]:
    """Returns the least and greatest value among the real tokens of each run, as [batch, runs]."""
    values, segment_ids = (
        pad_to_multiple(x, run).reshape(len(x), -1, run) for x in (values, segment_ids)
    )
    real = segment_ids != PADDING
    return values.min(2, where=real, initial=FAR), values.max(2, where=real, initial=-FAR)


def unmatched_padding(segment_ids: jax.Array) -> jax.Array:
    """Gives one side's padding an id that no token has, for kernels that only test equality."""
    return jnp.where(segment_ids == PADDING, jnp.iinfo(jnp.int32).min, segment_ids)
