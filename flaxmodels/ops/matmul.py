"""The one matmul: our rules of precision, in the form that each platform runs fastest."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from flaxmodels.ops import cpu_matmul
from flaxmodels.ops.device import cpu_has, target_device

# The name under which a finished projection is offered to a remat policy, as a matmul's result is.
PROJECTIONS = "projections"

# On a CPU, a product of more rows than this pays for a copy of its weights.
_THIN_ROWS = 128
# Smaller matrices cost nothing to copy.
_LARGE_MATRIX = 2**16


class WrappedKernel(struct.PyTreeNode):
    """Stands in the parameter tree for a matrix that is stored in another form."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the array that this stands for, with any layer axis."""
        raise NotImplementedError

    def times(self, x: jax.Array, dtype: DTypeLike, output_dtype: DTypeLike) -> jax.Array:
        """Maps [..., inputs] to [..., outputs]."""
        raise NotImplementedError

    def look_up(self, ids: jax.Array) -> jax.Array:
        """Returns rows of a table, [..., inputs]. An id outside it gives NaN."""
        raise NotImplementedError


def matmul(
    product: Callable[..., jax.Array],
    x: jax.Array,
    y: jax.Array,
    dtype: DTypeLike,
    output_dtype: DTypeLike,
) -> jax.Array:
    """Applies a `product` such as `jnp.dot` to operands in `dtype`. float32 is always float32."""
    x, y = x.astype(dtype), y.astype(dtype)
    precision = "highest" if x.dtype == jnp.float32 else None
    written = output_dtype
    if target_device().platform == "cpu":
        # The CPU's fast matmuls write float32, and read it too if it lacks bfloat16 instructions.
        written = jnp.float32
        if x.dtype != jnp.bfloat16 or not cpu_has("bf16"):
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    elif x.dtype == jnp.bfloat16 and jnp.dtype(written) == jnp.float32:
        return _widening(product, x, y)
    return product(x, y, precision=precision, preferred_element_type=written).astype(output_dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widening(product: Callable[..., jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """Writes float32. Left to JAX, the backward pass would then multiply in float32 too."""
    return product(x, y, preferred_element_type=jnp.float32)


@_widening.defjvp
def _widening_jvp(product: Callable[..., jax.Array], primals: tuple, tangents: tuple) -> tuple:
    _, tangent = jax.jvp(product, primals, tangents)
    return _widening(product, *primals), tangent.astype(jnp.float32)


def project(
    x: jax.Array,
    weights: jax.Array | WrappedKernel,
    dtype: DTypeLike,
    output_dtype: DTypeLike,
    *,
    is_table: bool = False,
) -> jax.Array:
    """Maps [..., inputs] to [..., outputs].

    `weights` has its input axes first, or if it `is_table`, is [outputs, inputs].
    """
    if isinstance(weights, WrappedKernel):
        return weights.times(x, dtype, output_dtype)
    *batch, inputs = x.shape
    matrix = weights if is_table else weights.reshape(inputs, -1)
    product = functools.partial(jnp.tensordot, axes=(-1, int(is_table)))
    rows, outputs = math.prod(batch), matrix.size // inputs
    if rows == 1 and target_device().platform == "gpu":
        # For one row the compiler writes a sum of its own, and transposes the whole stack for it.
        padded = jnp.pad(x.reshape(1, inputs), [(0, 7), (0, 0)])
        return matmul(product, padded, matrix, dtype, output_dtype)[0].reshape(*batch, outputs)
    if not cpu_matmul.applies():
        return matmul(product, x, matrix, dtype, output_dtype)
    # With a batch axis, the backward pass would transpose the activations in memory.
    flat = x.reshape(rows, inputs).astype(dtype)
    if rows > _THIN_ROWS or matrix.size < _LARGE_MATRIX:
        y = matmul(product, flat, matrix, dtype, output_dtype)
    else:
        y = _thin_product(flat, matrix, is_table).astype(output_dtype)
    return y.reshape(*batch, outputs)


def _thin_product(x: jax.Array, matrix: jax.Array, is_table: bool) -> jax.Array:
    """Multiplies so few rows, on a CPU, that a copy of `matrix` would show. It writes float32."""
    rows, inputs = x.shape
    outputs = matrix.size // inputs
    in_place = rows <= cpu_matmul.FEW_ROWS and inputs % cpu_matmul.RUN == 0

    def columns(first: jax.Array | int, count: int) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(matrix, first, count, axis=int(not is_table))
        if in_place:
            times = cpu_matmul.times_table if is_table else cpu_matmul.times_kernel
            return times(x, piece.astype(x.dtype).astype(jnp.float32))
        if is_table:  # The right operand is repacked, so it should be the small one.
            return matmul(jnp.dot, piece, x.T, x.dtype, jnp.float32).T
        return matmul(jnp.dot, x, piece, x.dtype, jnp.float32)

    if is_table and not in_place and matrix.dtype == x.dtype == jnp.float32:
        return columns(0, outputs)  # It lies in no stack, and needs no widening.
    return cpu_matmul.in_pieces(columns, rows, inputs, outputs)
