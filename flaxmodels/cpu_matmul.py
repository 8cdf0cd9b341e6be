"""Products for a CPU that multiplies few rows, where reading the weights is all of the time.

XLA's matmul needs its matrix whole and in float32, so it would first copy a layer out of its
stack and widen it. These forms read the weights where they lie, or widen a cacheful at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.hardware import target_device

# Up to this many rows, multiplying and adding in place beats a matmul.
FEW_ROWS = 4

# Weights in a piece, so that what is widened, or else the partial sums, stay in cache.
_WIDENED, _IN_PLACE = 2**22, 2**25
# A loop needs its operands copied out of their stack; unrolled pieces do not.
_MOST_UNROLLED = 16


def applies() -> bool:
    """Under a mesh, pieces would cut across the shards."""
    return target_device().platform == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def fused_sum(terms: jax.Array, axis: int) -> jax.Array:
    """Sums a short axis in the loop that makes the terms.

    XLA hands a plain sum to a library that needs the terms in memory. Rounding to the precision
    that a float32 has anyway changes nothing, but keeps the sum from being recognised.
    """

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(a + b, exponent_bits=8, mantissa_bits=23)

    return jax.lax.reduce(terms, np.float32(0), add, (axis,))


def computed_once(x: jax.Array) -> jax.Array:
    """Keeps what makes `x` out of the loop over the weights."""
    return jax.lax.optimization_barrier(x.astype(jnp.float32))


def in_pieces(
    product: Callable[[jax.Array | int, int], jax.Array], rows: int, inputs: int, outputs: int
) -> jax.Array:
    """Float32 [rows, outputs], from `product(first, count)`, which gives some of the columns."""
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
