"""A matmul with an epilogue: the products are finished in registers before they are written.

At a width of 768, writing two projections and reading them back for RoPE or for the MLP's gate
takes half as long as the products themselves.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from flaxmodels.ops.hopper import pipeline
from flaxmodels.ops.hopper.pipeline import STRIP, Ref, Ring, Tile, divide

_STRIPS, _STAGES = 2, 4
ROWS, COLUMNS, DEPTH = _STRIPS * STRIP, 128, 64  # Of one step.


def fused_matmul(
    epilogue: Callable[..., Sequence[jax.Array]],
    x: jax.Array,
    weights: Sequence[jax.Array],
    extras: Sequence[jax.Array],
    name: str,
) -> list[jax.Array]:
    """Returns `epilogue(*(x @ w for w in weights), *extras)`, worked out block by block.

    Args:
        epilogue: takes blocks of COLUMNS columns, the products in float32, and returns such blocks.
        x: [tokens, width], in multiples of ROWS and DEPTH.
        weights: [width, features], in multiples of COLUMNS.
        extras: [tokens, features], in the dtype of `x`. One that has a whole fraction of either
            size repeats. Shared memory has room for three weights and extras together.
        name: of the kernel, in profiles.
    """
    (tokens, width), features = x.shape, weights[0].shape[1]
    steps = width // DEPTH

    def place(tile: Tile) -> tuple[jax.Array, jax.Array]:
        row, column = divide(tile.number, features // COLUMNS)
        return row * _STRIPS, column

    def load(refs: Any, tile: Tile) -> int:
        (x, weights, extras), _, (x_ring, weight_ring, *extra_rings), _ = refs
        strip, column = place(tile)

        @pl.loop(0, steps)
        def load_step(step: jax.Array) -> None:
            count = tile.steps_before + step
            x_ring.fill(count, lambda _, i: _block(x, strip + i, step, (STRIP, DEPTH)))
            weight_ring.fill(count, lambda n, _: _block(weights[n], step, column, (DEPTH, COLUMNS)))

        for ring in extra_rings:
            ring.fill(tile.tiles_before, lambda n, i: _block(extras[n], strip + i, column))
        return steps

    def compute(refs: Any, tile: Tile) -> int:
        _, results, (x_ring, weight_ring, *extra_rings), staging = refs
        strip, column = place(tile)

        def release(step: jax.Array | int) -> None:
            x_ring.release(tile.steps_before + step)
            weight_ring.release(tile.steps_before + step)

        def multiply(products: dict[str, Ref]) -> list[jax.Array]:
            def step(index: jax.Array, _: None) -> None:
                (x,) = x_ring.acquire(tile.steps_before + index).values()
                for name, weight in weight_ring.acquire(tile.steps_before + index).items():
                    plgpu.wgmma(products[name], x, weight)
                # This step's products stay in flight, so that the tensor cores never run dry.
                plgpu.wgmma_wait(len(products))
                pl.when(index > 0)(lambda: release(index - 1))

            lax.fori_loop(0, steps, step, None)
            return [product[...] for product in products.values()]

        blocks = pl.run_scoped(multiply, _numbered([plgpu.ACC((STRIP, COLUMNS))] * len(weights)))
        release(steps - 1)
        # There is no room for more buffers, so results leave through those that extras came in.
        if extras:
            exits = list(extra_rings[0].acquire(tile.tiles_before).values())
            blocks += [buffer[...] for buffer in exits]
            pipeline.finish_reading()
        else:
            exits = [staging.at[pipeline.own_strip()]]
        for values, result, buffer in zip(epilogue(*blocks), results, itertools.cycle(exits)):
            plgpu.wait_smem_to_gmem(len(exits) - 1, wait_read_only=True)
            pipeline.store(values, buffer, _block(result, strip + pipeline.own_strip(), column))
        for ring in extra_rings:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            ring.release(tile.tiles_before)
        return steps

    def ring(count: int, shape: tuple[int, int], stages: int, shared: bool) -> Ring:
        parts = _numbered([jax.ShapeDtypeStruct(shape, x.dtype)] * count)
        return Ring.allocate(parts, stages, _STRIPS, shared=shared)

    rings = [
        ring(1, (STRIP, DEPTH), _STAGES, shared=False),
        ring(len(weights), (DEPTH, COLUMNS), _STAGES, shared=True),
        *([ring(len(extras), (STRIP, COLUMNS), 1, shared=False)] if extras else []),
    ]
    dtypes = [jnp.float32] * len(weights) + [x.dtype] * len(extras)
    outputs = jax.eval_shape(epilogue, *(jax.ShapeDtypeStruct((STRIP, COLUMNS), d) for d in dtypes))
    return pipeline.launch(
        load,
        compute,
        (x, _numbered(weights), _numbered(extras)),
        [jax.ShapeDtypeStruct((tokens, features), x.dtype)] * len(outputs),
        rings,
        None if extras else pipeline.buffers(_STRIPS, (STRIP, COLUMNS), x.dtype),
        tiles=tokens // ROWS * (features // COLUMNS),
        strips=_STRIPS,
        name=name,
    )


def _numbered(items: Sequence[Any]) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(items)}


def _block(ref: Ref, row: Any, column: Any, shape: tuple[int, int] = (STRIP, COLUMNS)) -> Ref:
    """Returns block (row, column) of a matrix that repeats in both directions."""
    sides = zip((row, column), ref.shape, shape, strict=True)
    return ref.at[
        tuple(pl.ds(divide(at, whole // size)[1] * size, size) for at, whole, size in sides)
    ]
