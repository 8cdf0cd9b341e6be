"""Finds the blocks that splash attention has to visit, and lists them as steps of its grid.

Splash reads two tables from scalar memory at each step: which block to fetch, and whether to
compute. JAX fills them from a static mask. We fill them at run time, from the segment ids too.
A kernel holds one block, a strip, while it steps through the blocks of the other side.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.ops.mask import PADDING, Window, extremes

# A block's ids are kept as a set of their remainders. A prime keeps round numbers apart.
_MODULUS = 1021
_WORD_BITS = 32


class Steps(NamedTuple):
    """The block that each step fetches, and whether it computes, as [calls, strips, steps]."""

    block: jax.Array
    computes: jax.Array


@dataclasses.dataclass(frozen=True)
class Visits:
    """The blocks that each strip has to visit.

    Attributes:
        reached: [strips, blocks], those within the window.
        visited: [batch or 1, strips, blocks], those of them that also share a segment.
    """

    reached: np.ndarray
    visited: jax.Array

    @property
    def width(self) -> int:
        """Returns the number of steps that is enough for a strip, whatever the segments."""
        return max(1, int(self.reached.sum(-1).max()))

    def transposed(self) -> "Visits":
        """Returns the same visits for a kernel that holds keys and steps through queries."""
        return Visits(self.reached.T, self.visited.mT)

    def fit_in(self, narrowing: int) -> jax.Array:
        """Returns whether a grid that is `narrowing` times narrower has steps enough."""
        return self.visited.sum(-1).max() <= self._narrowed(narrowing)

    def compact_steps(self, rows: int, narrowing: int) -> Steps:
        """Lists each strip's blocks one after the other, for calls of `rows` rows each.

        A strip's idle steps come first and name its first block. The pipeline fetches a block only
        when the name changes, so they fetch nothing extra, and the strip's last product hides the
        fetch for the next strip.
        """
        listed = jnp.sort(self._numbered())[..., -self._narrowed(narrowing) :]
        return self._joined(rows, listed, listed >= 0)

    def steps_in_place(self, rows: int) -> Steps:
        """Gives step i of each strip to block i. An idle step names a visited block beside it."""
        return self._joined(rows, jax.lax.cummax(self._numbered(), 2), self.visited)

    def _narrowed(self, narrowing: int) -> int:
        return -(-self.width // narrowing)

    def _numbered(self) -> jax.Array:
        return jnp.where(self.visited, jnp.arange(self.reached.shape[1]), -1)

    def _joined(self, rows: int, block: jax.Array, computes: jax.Array) -> Steps:
        """Replaces -1 with the strip's first block, and numbers the blocks through `rows` rows."""
        batch, strips, blocks = self.visited.shape
        block = jnp.maximum(block, self.visited.argmax(-1, keepdims=True))
        block += np.arange(batch)[:, None, None] % rows * blocks
        return Steps(*(x.reshape(batch // rows, rows * strips, -1) for x in (block, computes)))


def find_visits(
    lengths: tuple[int, int],
    sizes: tuple[int, int],
    window: Window,
    ids: tuple[jax.Array, jax.Array] | None,
) -> Visits:
    """Returns the blocks of keys that each block of queries has to visit.

    Args:
        lengths: the numbers of queries and of keys in a row, in whole blocks.
        sizes: the numbers of queries and of keys in a block.
        window: how far a query sees.
        ids: the queries' and the keys' segment ids [batch, time], if blocks are skipped by them.
    """
    reached = in_window(lengths, sizes, window)
    visited = jnp.asarray(reached)[None]
    return Visits(reached, visited if ids is None else visited & _share_a_segment(*ids, sizes))


def in_window(lengths: tuple[int, int], sizes: tuple[int, int], window: Window) -> np.ndarray:
    """Returns which [query blocks, key blocks] of the given sizes the window reaches."""
    first_query = np.arange(0, lengths[0], sizes[0])[:, None]
    ahead = np.arange(0, lengths[1], sizes[1]) - first_query
    left, right = (np.inf if reach is None else reach for reach in window)
    return (ahead + sizes[1] - 1 >= -left) & (ahead - (sizes[0] - 1) <= right)


def _share_a_segment(query_ids: jax.Array, key_ids: jax.Array, sizes: tuple[int, int]) -> jax.Array:
    """Returns which [batch, query blocks, key blocks] may have a segment in common.

    No such pair is missed. Two tests rule out the others: the ranges of the ids, which is exact
    for rising ids, and their remainders, which is exact for up to 1,021 consecutive ids in any
    order.
    """
    query_low, query_high, query_set = (x[:, :, None] for x in _summarize(query_ids, sizes[0]))
    key_low, key_high, key_set = (x[:, None] for x in _summarize(key_ids, sizes[1]))
    return (query_low <= key_high) & (key_low <= query_high) & (query_set & key_set).any(-1)


def _summarize(ids: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each block's least and greatest id, and its ids' remainders as a set of bits."""
    blocks = ids.reshape(len(ids), -1, 1, size)
    word, bit = jnp.divmod(blocks % _MODULUS, _WORD_BITS)
    words = np.arange(-(-_MODULUS // _WORD_BITS))[:, None]
    bits = jnp.where((word == words) & (blocks != PADDING), 1 << bit, 0)
    return *extremes(ids, ids, size), jax.lax.reduce_or(bits, [3])
