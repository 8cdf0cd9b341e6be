"""Products for a CPU that multiplies few rows, where reading the weights is all of the time.

XLA's matmul needs its matrix whole and in float32, so it would first copy a layer out of its
stack and widen it. These forms read the weights where they lie, or widen a cacheful at a time.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.ops.device import target_device

# Up to this many rows, multiplying and adding in place beats a matmul.
FEW_ROWS = 4
# Inputs summed in one loop: the compiler unrolls, and so vectorizes, no more.
RUN = 16

# Weights in a piece, so that what is widened, or else the partial sums, stay in cache.
_WIDENED, _IN_PLACE = 2**22, 2**25
# A loop needs its operands copied out of their stack; unrolled pieces do not.
_MOST_UNROLLED = 16


def applies() -> bool:
    """Returns whether the target is one CPU. Under a mesh, pieces would cut across the shards."""
    return target_device().platform == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def fused_sums(terms: Sequence[jax.Array], axis: int) -> Sequence[jax.Array]:
    """Sums a short axis of each array, all in the one loop that makes their terms.

    XLA hands a plain sum to a library that needs the terms in memory.
    """

    def add(sums: list[jax.Array], terms: list[jax.Array]) -> list[jax.Array]:
        return [_fenced(a + b) for a, b in zip(sums, terms, strict=True)]

    return jax.lax.reduce(list(terms), [np.float32(0)] * len(terms), add, (axis,))


def computed_once(x: jax.Array) -> jax.Array:
    """Keeps what makes `x` out of the loop over the weights."""
    return jax.lax.optimization_barrier(x.astype(jnp.float32))


def times_kernel(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiplies float32 [rows, inputs] by [inputs, outputs], row by row so that it vectorizes."""
    runs = kernel.reshape(-1, RUN, kernel.shape[1])
    parts = fused_sums([row.reshape(-1, RUN, 1) * runs for row in computed_once(x)], axis=1)
    # In jax 0.10 a bare sum would draw the next projection's terms into the library with it.
    return _fenced(jnp.stack([part.sum(axis=0) for part in parts]))


def times_table(x: jax.Array, table: jax.Array) -> jax.Array:
    """Multiplies float32 [rows, inputs] by a table [outputs, inputs], which is read in order."""
    vectors = table.shape[1] // RUN
    run = max(count for count in range(1, RUN + 1) if vectors % count == 0)
    runs = table.reshape(len(table), -1, run, RUN)
    parts = fused_sums([row.reshape(-1, run, RUN) * runs for row in computed_once(x)], axis=2)
    return jnp.stack([part.sum(axis=(1, 2)) for part in parts])


def in_pieces(
    product: Callable[[jax.Array | int, int], jax.Array], rows: int, inputs: int, outputs: int
) -> jax.Array:
    """Returns float32 [rows, outputs], of which `product(first, count)` gives some columns."""
    pieces = -(-inputs * outputs // (_IN_PLACE if rows <= FEW_ROWS else _WIDENED))
    count = -(-outputs // (64 * pieces)) * 64
    if count >= outputs:
        return product(0, outputs)

    def add_piece(index: jax.Array, y: jax.Array) -> jax.Array:
        first = jnp.minimum(index * count, outputs - count)
        return jax.lax.dynamic_update_slice_in_dim(y, product(first, count), first, axis=1)

    empty = jnp.zeros((rows, outputs), jnp.float32)
    pieces = -(-outputs // count)
    return jax.lax.fori_loop(0, pieces, add_piece, empty, unroll=pieces <= _MOST_UNROLLED)


def _fenced(x: jax.Array) -> jax.Array:
    """Rounds to the precision that `x` has anyway, which XLA's library does not know how to do."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
