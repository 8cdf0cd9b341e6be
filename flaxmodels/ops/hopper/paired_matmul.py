"""Two projections of one input, finished in registers before they are written.

At a width of 768, writing two projections and reading them back for RoPE or for the MLP's gate
takes half as long as the products themselves.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from flaxmodels.ops.hopper import pipeline
from flaxmodels.ops.hopper.pipeline import STRIP, Ref, Ring, Tile, divide

_STRIPS, _STAGES = 2, 4
ROWS, COLUMNS, DEPTH = _STRIPS * STRIP, 128, 64  # Of one step.


def paired_matmul(
    finish: Callable[..., Sequence[jax.Array]],
    x: jax.Array,
    weights: Sequence[jax.Array],
    tables: Sequence[jax.Array],
) -> list[jax.Array]:
    """`finish(x @ weights[0], x @ weights[1], *tables)`, on float32 blocks of COLUMNS columns.

    Args:
        finish: returns arrays that are shaped like the products.
        x: [tokens, width], in multiples of ROWS and DEPTH.
        weights: both [width, features], in multiples of COLUMNS.
        tables: [tokens, any], at most COLUMNS wide together, and read in the dtype of `x`. If they
            have a whole fraction of the tokens, they repeat.
    """
    (tokens, width), features = x.shape, weights[0].shape[1]
    steps = width // DEPTH
    edges = np.cumsum([0, *(table.shape[1] for table in tables)])

    def finish_block(products: Sequence[jax.Array], table: Any) -> Sequence[jax.Array]:
        spans = itertools.pairwise(edges)
        return finish(*products, *(table[:, a:b].astype(jnp.float32) for a, b in spans))

    def place(tile: Tile) -> tuple[jax.Array, Any]:
        row, column = divide(tile.number, features // COLUMNS)
        return row * _STRIPS, pl.ds(column * COLUMNS, COLUMNS)

    def load(refs: Any, tile: Tile) -> int:
        (x, weights, table), _, (x_ring, weight_ring, *table_rings), _ = refs
        strip, columns = place(tile)

        @pl.loop(0, steps)
        def load_step(step: jax.Array) -> None:
            count, depth = tile.steps_before + step, pl.ds(step * DEPTH, DEPTH)
            x_ring.fill(count, lambda _, i: x.at[_rows(x, strip + i), depth])
            weight_ring.fill(count, lambda name, _: weights[name].at[depth, columns])

        for ring in table_rings:
            ring.fill(tile.tiles_before, lambda _, i: table.at[_rows(table, strip + i)])
        return steps

    def compute(refs: Any, tile: Tile) -> int:
        _, results, (x_ring, weight_ring, *table_rings), staging = refs
        strip, columns = place(tile)

        def release(step: jax.Array | int) -> None:
            x_ring.release(tile.steps_before + step)
            weight_ring.release(tile.steps_before + step)

        def multiply(products: dict[str, Ref]) -> list[jax.Array]:
            def step(index: jax.Array, _: None) -> None:
                x = x_ring.acquire(tile.steps_before + index)["x"]
                for name, weight in weight_ring.acquire(tile.steps_before + index).items():
                    plgpu.wgmma(products[name], x, weight)
                # This step's products stay in flight, so that the tensor cores never run dry.
                plgpu.wgmma_wait(len(products))
                pl.when(index > 0)(lambda: release(index - 1))

            lax.fori_loop(0, steps, step, None)
            return [product[...] for product in products.values()]

        products = pl.run_scoped(multiply, dict.fromkeys(named, plgpu.ACC((STRIP, COLUMNS))))
        release(steps - 1)
        # There is room for one more buffer, so results leave through the one the table came in.
        if tables:
            buffer = table_rings[0].acquire(tile.tiles_before)["table"]
        else:
            buffer = staging.at[pipeline.own_strip()]
        finished = finish_block(products, buffer[...] if tables else None)
        for values, result in zip(finished, results, strict=True):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            rows = _rows(result, strip + pipeline.own_strip())
            pipeline.store(values, buffer, result.at[rows, columns])
        for ring in table_rings:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            ring.release(tile.tiles_before)
        return steps

    def ring(names: Any, shape: tuple[int, int], stages: int, shared: bool) -> Ring:
        parts = dict.fromkeys(names, jax.ShapeDtypeStruct(shape, x.dtype))
        return Ring.allocate(parts, stages, _STRIPS, shared=shared)

    named = dict(zip(("first", "second"), weights, strict=True))
    rings = [
        ring(["x"], (STRIP, DEPTH), _STAGES, False),
        ring(named, (DEPTH, COLUMNS), _STAGES, True),
    ]
    table = staging = None
    if tables:
        table = jnp.pad(jnp.concatenate(tables, 1), [(0, 0), (0, COLUMNS - edges[-1])]).astype(
            x.dtype
        )
        rings.append(ring(["table"], (STRIP, COLUMNS), 1, False))
    else:
        staging = pipeline.buffers(_STRIPS, (STRIP, COLUMNS), x.dtype)
    block = jax.ShapeDtypeStruct((STRIP, COLUMNS), jnp.float32)
    outputs = len(jax.eval_shape(finish_block, [block, block], block))
    return pipeline.launch(
        load,
        compute,
        (x, named, table),
        [jax.ShapeDtypeStruct((tokens, features), x.dtype)] * outputs,
        rings,
        staging,
        tiles=tokens // ROWS * (features // COLUMNS),
        strips=_STRIPS,
        name="paired_matmul",
    )


def _rows(ref: Ref, strip: jax.Array) -> Any:
    return pl.ds(divide(strip, ref.shape[0] // STRIP)[1] * STRIP, STRIP)
