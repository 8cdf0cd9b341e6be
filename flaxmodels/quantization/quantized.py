"""A quantized matrix: what is stored, and how it is multiplied and looked up."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from flaxmodels.ops import cpu_matmul
from flaxmodels.ops.device import target_device
from flaxmodels.ops.matmul import WrappedKernel, matmul

# Inputs that are rotated together. A matrix is padded to a multiple of them.
BLOCK = 64
# Words summed in one loop on a CPU: the compiler unrolls, and so vectorizes, no more.
_RUN = 4

exact_dot = functools.partial(jnp.dot, precision="highest")


class Scheme(NamedTuple):
    bits: int
    group: int  # inputs that share a scale

    @property
    def per_word(self) -> int:
        return 32 // self.bits


SCHEMES = {"int8": Scheme(bits=8, group=64), "int4": Scheme(bits=4, group=32)}


def rotate(x: jax.Array) -> jax.Array:
    """Pads the last axis, and turns each block by a Hadamard matrix, which is its own inverse."""
    index = np.arange(BLOCK)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index) / BLOCK**0.5
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK)])
    return exact_dot(x.reshape(-1, BLOCK), hadamard.astype(np.float32)).reshape(x.shape)


class Quantized(WrappedKernel):
    """The map x ↦ rotate(x * gains) @ (integers * scales) + (x · direction) * along.

    In a stack of layers, each array has the layer axis first.

    Attributes:
        values: int32 [groups, words, outputs]. A word holds the signed integers of consecutive
            inputs, the first in its lowest bits.
        scales: bfloat16 [groups, outputs].
        gains: float32 [inputs].
        direction: float32 [inputs], a unit vector along which a table is exact; None for a kernel.
        along: float32 [outputs], or None likewise.
        scheme: one of `SCHEMES`.
        layer_shape: the shape of the array that one layer's matrix stands for.
        dtype: the dtype of that array.
    """

    values: jax.Array
    scales: jax.Array
    gains: jax.Array
    direction: jax.Array | None
    along: jax.Array | None
    scheme: str = struct.field(pytree_node=False)
    layer_shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)

    @classmethod
    def abstract(
        cls, scheme: str, shape: tuple[int, ...], input_axes: slice, dtype: DTypeLike
    ) -> Self:
        """Returns the types that stand for an array of `shape`, summed over `input_axes`.

        Axes before those are layers, except in a table, whose last axis is its input.
        """
        is_table = input_axes.stop == len(shape)
        layers = () if is_table else shape[: input_axes.start]
        layer_shape, inputs = shape[len(layers) :], math.prod(shape[input_axes])
        outputs, group = math.prod(layer_shape) // inputs, SCHEMES[scheme].group
        groups = -(-inputs // BLOCK) * BLOCK // group

        def array(dtype: DTypeLike, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(layers + shape, dtype)

        return cls(
            values=array(jnp.int32, groups, group // SCHEMES[scheme].per_word, outputs),
            scales=array(jnp.bfloat16, groups, outputs),
            gains=array(jnp.float32, inputs),
            direction=array(jnp.float32, inputs) if is_table else None,
            along=array(jnp.float32, outputs) if is_table else None,
            scheme=scheme,
            layer_shape=layer_shape,
            dtype=jnp.dtype(dtype),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gains.shape[:-1] + self.layer_shape

    def times(self, x: jax.Array, dtype: DTypeLike, output_dtype: DTypeLike) -> jax.Array:
        x = x.astype(jnp.float32)
        rotated = rotate(x * self.gains)
        if cpu_matmul.applies():
            flat, outputs = jax.lax.collapse(rotated, 0, x.ndim - 1), self.scales.shape[-1]
            columns = functools.partial(self._columns, flat, dtype)
            y = cpu_matmul.in_pieces(columns, len(flat), flat.shape[1], outputs)
        else:
            y = self._product(rotated, self.values, self.scales, dtype)
        y = y.reshape(*x.shape[:-1], -1)
        if self.direction is not None and self.along is not None:
            y += exact_dot(x, self.direction)[..., None] * self.along
        return y.astype(output_dtype)

    def look_up(self, ids: jax.Array) -> jax.Array:
        assert self.direction is not None and self.along is not None

        def chosen(array: jax.Array) -> jax.Array:
            array = jnp.asarray(array)
            return array.at[..., ids.ravel()].get(mode="fill", wrap_negative_indices=False)

        rows = rotate(self._widen(chosen(self.values), chosen(self.scales)).T)
        rows = rows[:, : len(self.gains)] * self.gains
        rows += chosen(self.along)[:, None] * self.direction
        return rows.reshape(*ids.shape, -1).astype(self.dtype)

    def _integers(self, words: jax.Array, place: Any) -> jax.Array:
        bits = SCHEMES[self.scheme].bits
        return ((words << (32 - bits - bits * place)) >> (32 - bits)).astype(jnp.float32)

    def _widen(self, values: jax.Array, scales: jax.Array) -> jax.Array:
        """Returns the rotated matrix, in float32 [padded inputs, outputs]."""
        places = jnp.arange(SCHEMES[self.scheme].per_word)[:, None]
        matrix = self._integers(values[:, :, None], places) * scales[:, None, None]
        return jax.lax.collapse(matrix, 0, 3)

    def _columns(
        self, rotated: jax.Array, dtype: DTypeLike, first: jax.Array | int, count: int
    ) -> jax.Array:
        values, scales = (
            jax.lax.dynamic_slice_in_dim(array, first, count, axis=-1)
            for array in (self.values, self.scales)
        )
        return self._product(rotated, values, scales, dtype)

    def _product(
        self, rotated: jax.Array, values: jax.Array, scales: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """A few rows meet the words as they are stored; for more, widening them pays."""
        rows, platform = math.prod(rotated.shape[:-1]), target_device().platform
        if rows > cpu_matmul.FEW_ROWS or platform == "tpu":
            return matmul(jnp.dot, rotated, self._widen(values, scales), dtype, jnp.float32)
        per_word = SCHEMES[self.scheme].per_word
        words = values.reshape(len(values), -1, _RUN, values.shape[-1])
        integers = [self._integers(words, place) for place in range(per_word)]

        def terms(x: jax.Array) -> jax.Array:
            sums = sum(x[..., place, None] * integers[place] for place in range(per_word))
            # Scaling each word's sum, not the run's, keeps the words' additions independent.
            return sums * scales[:, None, None].astype(jnp.float32)

        by_row = cpu_matmul.computed_once(rotated.reshape(rows, *words.shape[:3], per_word))
        together = cpu_matmul.RUN // per_word if platform == "cpu" else rows
        parts = (
            part
            for first in range(0, rows, together)
            for part in cpu_matmul.fused_sums([*map(terms, by_row[first:][:together])], axis=2)
        )
        return jnp.stack([part.sum(axis=(0, 1)) for part in parts])


def scheme_of(params: Any) -> str | None:
    """Returns the scheme of the quantized matrices in a tree, if it has any."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Quantized))
    return next((node.scheme for node in nodes if isinstance(node, Quantized)), None)
