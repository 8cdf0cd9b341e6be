"""Kernels that make one pass over rows [tokens, width]: the norm, its sums, and RoPE's gradient.

They read global memory straight into registers. XLA would often read the rows twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from flaxmodels.ops.device import target_device
from flaxmodels.ops.hopper import pipeline
from flaxmodels.ops.hopper.pipeline import Ref
from flaxmodels.ops.norm import Normalization

ROWS = 4  # A warp holds a whole row of the norm.
WIDTH_STEP = 128  # 32 lanes of 4 values.
WIDEST = 1024  # The sums hold four values of each channel in registers.

_ROTATED_ROWS = 16
_BLOCKS_PER_MULTIPROCESSOR = 4

_BY_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((ROWS, WIDTH_STEP), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
# Columns that lie a multiple of 32 apart, as the two halves of a head do, meet in one lane.
_BY_HALF_HEAD = plgpu.Layout.TILED(
    plgpu.Tiling(((_ROTATED_ROWS, 32), (4, 32), (4,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)


def norm(normalize: Normalization, x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the norm of `x` in bfloat16, and each row's gain [tokens]."""

    def kernel(inputs: list[Ref], outputs: list[Ref]) -> None:
        (x, scale), rows = inputs, _rows(lax.axis_index("block"), ROWS)
        normed, gain = normalize(_load(x.at[rows]), _load(scale))
        outputs[0][rows], outputs[1][rows] = normed.astype(jnp.bfloat16), gain

    outputs = [jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), _float32(len(x))]
    return _launch(kernel, [x, _for_each_warp(scale)], outputs, len(x) // ROWS, "norm_forward")


def norm_sums(
    normed: jax.Array, d_normed: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the sums that the norm's gradients need.

    They are `d_normed * normed` summed over each row and over each column, and `d_normed * scale`
    summed over each row.
    """
    tokens, width = normed.shape
    tiles = tokens // ROWS
    blocks = min(tiles, _BLOCKS_PER_MULTIPROCESSOR * (target_device().num_cores or tiles))

    def kernel(inputs: list[Ref], outputs: list[Ref]) -> None:
        (normed, d_normed, scales), (by_row, by_column, scaled_by_row) = inputs, outputs
        block, scale = lax.axis_index("block"), _load(scales)

        def visit(count: jax.Array, columns: jax.Array) -> jax.Array:
            rows = _rows(block + count * blocks, ROWS)
            gradient = _load(d_normed.at[rows])
            products = gradient * _load(normed.at[rows])
            by_row[rows], scaled_by_row[rows] = products.sum(1), (gradient * scale).sum(1)
            return columns + products

        visits, _ = pipeline.divide(tiles - block + blocks - 1, blocks)
        zeros = plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), _BY_WARP)
        by_column[_rows(block, ROWS)] = lax.fori_loop(0, visits, visit, zeros)

    inputs = [normed, d_normed, _for_each_warp(scale)]
    outputs = [_float32(tokens), _float32(blocks * ROWS, width), _float32(tokens)]
    by_row, by_column, scaled_by_row = _launch(kernel, inputs, outputs, blocks, "norm_backward")
    return by_row, by_column.sum(0), scaled_by_row


def rotate_heads(
    rotate: Callable[..., jax.Array], arrays: Sequence[jax.Array], cos: jax.Array, sin: jax.Array
) -> list[jax.Array]:
    """Applies `rotate(head, cos, sin)` to each head of the `arrays` [tokens, heads × head_dim].

    The tables are [tokens, head_dim / 2]. If they have a whole fraction of the tokens, they repeat.
    """
    head_dim = 2 * cos.shape[1]

    def kernel(inputs: list[Ref], outputs: list[Ref]) -> None:
        block = lax.axis_index("block")
        rows = _rows(block, _ROTATED_ROWS)
        table_rows = _rows(pipeline.divide(block, len(cos) // _ROTATED_ROWS)[1], _ROTATED_ROWS)
        tables = [_load(table.at[table_rows], _BY_HALF_HEAD) for table in inputs[-2:]]

        @pl.loop(0, arrays[0].shape[1] // head_dim)
        def _(head: jax.Array) -> None:
            place = rows, pl.ds(head * head_dim, head_dim)
            heads = [_load(x.at[place], _BY_HALF_HEAD) for x in inputs[:-2]]
            for output, x in zip(outputs, heads, strict=True):
                output[place] = rotate(x, *tables).astype(output.dtype)

    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    blocks = len(arrays[0]) // _ROTATED_ROWS
    return _launch(kernel, [*arrays, cos, sin], outputs, blocks, "rope_backward")


def _rows(index: jax.Array, count: int) -> Any:
    return pl.ds(index * count, count)


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _for_each_warp(scale: jax.Array) -> jax.Array:
    return jnp.broadcast_to(scale, (ROWS, len(scale)))


def _load(ref: Ref, layout: Any = _BY_WARP) -> jax.Array:
    return pipeline.read(ref, layout).astype(jnp.float32)


def _launch(kernel: Callable[..., None], inputs: Any, outputs: Any, blocks: int, name: str) -> Any:
    grid = {"grid": (blocks,), "grid_names": ("block",)}
    return pipeline.call(kernel, inputs, outputs, kernel_name=name, **grid)
