"""RMS and layer norms with the residual sum before them, in one pass forward and one backward.

XLA reads the float32 residual stream twice in each direction, which at a width of 768 takes a third
of the model's time. Here a warp holds a whole row in registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from flaxmodels.ops.device import target_device
from flaxmodels.ops.hopper import pipeline
from flaxmodels.ops.hopper.pipeline import Ref
from flaxmodels.ops.normalisation import Normalisation

ROWS = 4  # One for each warp.
WIDTH_STEP = 128  # 32 lanes of 4 values.
WIDEST = 1024  # The backward pass holds five values of each channel in registers.

_BLOCKS_PER_MULTIPROCESSOR = 4


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def add_and_norm(
    normalise: Normalisation,
    dtype: DTypeLike,
    x: jax.Array,
    update: jax.Array | None,
    scale: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """`x + update` [tokens, width], and that sum normalised and scaled, in `dtype`."""

    def kernel(inputs: dict[str, Ref], outputs: dict[str, Ref]) -> None:
        rows = pl.ds(lax.axis_index("block") * ROWS, ROWS)
        total = _load(inputs["x"].at[rows])
        if update is not None:
            total += _load(inputs["update"].at[rows])
            outputs["sum"][rows] = total.astype(x.dtype)
        outputs["normed"][rows] = normalise(total, _load(inputs["scale"])).astype(dtype)

    outputs = {"normed": jax.ShapeDtypeStruct(x.shape, dtype)}
    if update is not None:
        outputs["sum"] = jax.ShapeDtypeStruct(x.shape, x.dtype)
    inputs = {"x": x, "update": update, "scale": _for_each_warp(scale)}
    results = _launch(kernel, inputs, outputs, len(x) // ROWS, "norm_forward")
    return results.get("sum", x), results["normed"]


def _results_and_saved(
    normalise: Normalisation,
    dtype: DTypeLike,
    x: jax.Array,
    update: jax.Array | None,
    scale: jax.Array,
) -> tuple:
    total, normed = add_and_norm(normalise, dtype, x, update, scale)
    # Of the update, only its presence and its dtype are needed.
    return (total, normed), (total, scale, None if update is None else update[:0])


def _gradients(normalise: Normalisation, _: DTypeLike, saved: tuple, d_results: tuple) -> tuple:
    total, scale, update = saved
    tiles, width = len(total) // ROWS, len(scale)
    blocks = min(tiles, _BLOCKS_PER_MULTIPROCESSOR * (target_device().num_cores or tiles))

    def kernel(inputs: dict[str, Ref], outputs: dict[str, Ref]) -> None:
        block, scale = lax.axis_index("block"), _load(inputs["scale"])

        def visit(count: jax.Array, d_scale: jax.Array) -> jax.Array:
            rows = pl.ds((block + count * blocks) * ROWS, ROWS)
            x, d_sum, d_normed = (_load(inputs[n].at[rows]) for n in ("sum", "d_sum", "d_normed"))
            unit, d_x = normalise.backward(x, d_normed * scale)
            d_sum += d_x
            for name in sorted(outputs.keys() - {"scale"}):
                outputs[name][rows] = d_sum.astype(outputs[name].dtype)
            return d_scale + d_normed * unit

        visits, _ = pipeline.divide(tiles - block + blocks - 1, blocks)
        zeros = plgpu.layout_cast(jnp.zeros((ROWS, width)), _row_for_each_warp())
        outputs["scale"][pl.ds(block * ROWS, ROWS)] = lax.fori_loop(0, visits, visit, zeros)

    outputs = {
        "x": jax.ShapeDtypeStruct(total.shape, total.dtype),
        "scale": jax.ShapeDtypeStruct((blocks * ROWS, width), jnp.float32),
    }
    if update is not None:
        outputs["update"] = jax.ShapeDtypeStruct(total.shape, update.dtype)
    inputs = {"sum": total, "d_sum": d_results[0], "d_normed": d_results[1]}
    found = _launch(
        kernel, inputs | {"scale": _for_each_warp(scale)}, outputs, blocks, "norm_backward"
    )
    return found["x"], found.get("update"), found["scale"].sum(0).astype(scale.dtype)


add_and_norm.defvjp(_results_and_saved, _gradients)


def _row_for_each_warp() -> Any:
    tiling = plgpu.Tiling(((ROWS, WIDTH_STEP), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def _for_each_warp(scale: jax.Array) -> jax.Array:
    return jnp.broadcast_to(scale, (ROWS, len(scale)))


def _load(ref: Ref) -> jax.Array:
    return pipeline.read(ref, _row_for_each_warp()).astype(jnp.float32)


def _launch(kernel: Callable[..., None], inputs: Any, outputs: Any, blocks: int, name: str) -> Any:
    return plgpu.kernel(
        kernel,
        out_type=(outputs,),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=pipeline.COMPILER_PARAMS,
    )(inputs)[0]
