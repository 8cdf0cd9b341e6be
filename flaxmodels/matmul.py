"""The one matmul: our rules of precision, in the form that each platform runs fastest."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from flaxmodels import cpu_matmul
from flaxmodels.hardware import target_device

# On a CPU, a product of more rows than this pays for a copy of its weights.
_THIN_ROWS = 128
# Smaller matrices cost nothing to copy.
_LARGE_MATRIX = 2**16
# Inputs summed in one loop: with more, its stream of loads outruns the CPU's prefetcher.
_RUN = 16


class Operator(struct.PyTreeNode):
    """Stands in the parameter tree for a matrix that is stored in another form."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that it stands for, with any layer axis."""
        raise NotImplementedError

    def times(self, x: jax.Array, dtype: DTypeLike, output_dtype: DTypeLike) -> jax.Array:
        """Maps [..., inputs] to [..., outputs]."""
        raise NotImplementedError


def matmul(
    product: Callable[..., jax.Array],
    x: jax.Array,
    y: jax.Array,
    dtype: DTypeLike,
    output_dtype: DTypeLike,
) -> jax.Array:
    """A `product` such as `jnp.dot`, of operands in `dtype`. float32 is float32 everywhere."""
    x, y = x.astype(dtype), y.astype(dtype)
    precision = "highest" if x.dtype == jnp.float32 else None
    written = output_dtype
    if target_device().platform == "cpu":
        # The CPU's fast matmuls write float32, and read it too if it lacks bfloat16 instructions.
        written = jnp.float32
        if x.dtype != jnp.bfloat16 or not _cpu_multiplies_bfloat16():
            x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    return product(x, y, precision=precision, preferred_element_type=written).astype(output_dtype)


def project(
    x: jax.Array,
    weights: jax.Array | Operator,
    dtype: DTypeLike,
    output_dtype: DTypeLike,
    *,
    is_table: bool = False,
) -> jax.Array:
    """Maps [..., inputs] to [..., outputs].

    `weights` has its input axes first, or if it `is_table`, is [outputs, inputs].
    """
    if isinstance(weights, Operator):
        return weights.times(x, dtype, output_dtype)
    *batch, inputs = x.shape
    matrix = weights if is_table else weights.reshape(inputs, -1)
    product = functools.partial(jnp.tensordot, axes=(-1, int(is_table)))
    rows, outputs = math.prod(batch), matrix.size // inputs
    has_flat_output = not is_table and weights.shape[-1] == outputs
    if rows == 1 and has_flat_output and target_device().platform == "gpu":
        # A sum reads a layer's weights in their stack, where a matmul is given a copy. With heads
        # in its output, though, the compiler transposes the whole stack.
        left, right = (y.astype(dtype).astype(jnp.float32) for y in (x.reshape(inputs, 1), matrix))
        return (left * right).sum(axis=0).reshape(*batch, outputs).astype(output_dtype)
    if rows > _THIN_ROWS or matrix.size < _LARGE_MATRIX or not cpu_matmul.applies():
        return matmul(product, x, matrix, dtype, output_dtype)
    flat = x.reshape(rows, inputs).astype(dtype)

    def columns(first: jax.Array | int, count: int) -> jax.Array:
        piece = jax.lax.dynamic_slice_in_dim(matrix, first, count, axis=int(not is_table))
        if rows > cpu_matmul.FEW_ROWS or inputs % _RUN:
            if is_table:  # The right operand is repacked, so it should be the small one.
                return matmul(jnp.dot, piece, flat.T, dtype, jnp.float32).T
            return matmul(product, flat, piece, dtype, jnp.float32)
        in_place = _times_table if is_table else _times_kernel
        return in_place(cpu_matmul.computed_once(flat), piece.astype(dtype).astype(jnp.float32))

    y = cpu_matmul.in_pieces(columns, rows, inputs, outputs)
    return y.reshape(*batch, outputs).astype(output_dtype)


def _times_kernel(x: jax.Array, kernel: jax.Array) -> jax.Array:
    runs = x.reshape(len(x), -1, _RUN, 1).swapaxes(0, 1)
    parts = cpu_matmul.fused_sum(runs * kernel.reshape(len(runs), 1, _RUN, -1), axis=2)
    if len(x) > 1:
        return parts.sum(axis=0)
    # In jax 0.10 a plain sum draws the next projection's terms into the library with it.
    return jnp.dot(jnp.ones(len(parts)), parts[:, 0], precision="highest")[None]


def _times_table(x: jax.Array, table: jax.Array) -> jax.Array:
    terms = x.reshape(len(x), _RUN, -1) * table.reshape(len(table), 1, _RUN, -1)
    return cpu_matmul.fused_sum(terms, axis=2).sum(axis=2).T


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    features = Path("/proc/cpuinfo")
    return features.exists() and "bf16" in features.read_text()
