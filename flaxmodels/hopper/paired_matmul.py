"""Two projections of one input, finished in registers before they are written.

At a width of 768, writing two projections and reading them back for RoPE or for the MLP's gate
takes half as long as the products themselves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from flaxmodels.hopper import pipeline
from flaxmodels.hopper.pipeline import STRIP, Ref, Ring, Tile, divide

STRIPS = 2
ROWS, COLUMNS, DEPTH = STRIPS * STRIP, 128, 64  # Of one step.


def paired_matmul(
    finish: Callable[..., Sequence[jax.Array]],
    x: jax.Array,
    weights: Sequence[jax.Array],
    tables: Sequence[jax.Array] = (),
    stages: int = 4,
    slots: int = 1,
) -> list[jax.Array]:
    """`finish(x @ weights[0], x @ weights[1], *tables)`, on blocks of 128 float32 columns.

    Args:
        finish: returns arrays that are shaped like the products.
        x: [tokens, width], in multiples of ROWS and DEPTH.
        weights: both [width, features], in multiples of COLUMNS.
        tables: [tokens, any], or a whole fraction of the tokens, in which case they repeat.
    """
    (tokens, width), features = x.shape, weights[0].shape[1]
    steps = width // DEPTH

    def place(tile: Tile) -> tuple[jax.Array, Any]:
        row, column = divide(tile.number, features // COLUMNS)
        return row * STRIPS, pl.ds(column * COLUMNS, COLUMNS)

    def load(refs: Any, tile: Tile) -> int:
        (x, weights, _), _, (x_ring, weight_ring), _ = refs
        strip, columns = place(tile)

        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            count, depth = tile.steps_before + step, pl.ds(step * DEPTH, DEPTH)
            x_ring.fill(count, lambda _, i: x.at[pl.ds((strip + i) * STRIP, STRIP), depth])
            weight_ring.fill(count, lambda name, _: weights[name].at[depth, columns])

        return steps

    def compute(refs: Any, tile: Tile) -> int:
        (_, _, tables), results, rings, staging = refs
        strip, columns = place(tile)
        strip += pipeline.own_strip()

        def own_rows(ref: Ref) -> Any:
            return pl.ds(divide(strip, ref.shape[0] // STRIP)[1] * STRIP, STRIP)

        def release(step: jax.Array | int) -> None:
            for ring in rings:
                ring.release(tile.steps_before + step)

        def multiply(products: dict[str, Ref]) -> list[jax.Array]:
            def step(index: jax.Array, _: None) -> None:
                x, weights = (ring.acquire(tile.steps_before + index) for ring in rings)
                for name, product in products.items():
                    plgpu.wgmma(product, x["x"], weights[name])
                # This step's products stay in flight, so that the tensor cores never run dry.
                plgpu.wgmma_wait(len(products))
                pl.when(index > 0)(lambda: release(index - 1))

            lax.fori_loop(0, steps, step, None)
            return [product[...] for product in products.values()]

        own_tables = [pipeline.fetch(table.at[own_rows(table)]) for table in tables]
        products = pl.run_scoped(multiply, dict.fromkeys(named, plgpu.ACC((STRIP, COLUMNS))))
        release(steps - 1)
        for i, (values, result) in enumerate(zip(finish(*products, *own_tables), results, strict=True)):
            if i % slots == 0:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            buffer = staging.at[pipeline.own_strip() * slots + i % slots]
            pipeline.store(values, buffer, result.at[own_rows(result), columns])
        return steps

    block = jax.ShapeDtypeStruct((STRIP, COLUMNS), "float32")
    table_parts = [jax.ShapeDtypeStruct((STRIP, t.shape[1]), t.dtype) for t in tables]
    outputs = len(jax.eval_shape(finish, block, block, *table_parts))
    named = dict(zip(("first", "second"), weights, strict=True))
    strip_part = {"x": jax.ShapeDtypeStruct((STRIP, DEPTH), x.dtype)}
    weight_parts = dict.fromkeys(named, jax.ShapeDtypeStruct((DEPTH, COLUMNS), x.dtype))
    return pipeline.launch(
        load,
        compute,
        inputs=(x, named, list(tables)),
        outputs=[jax.ShapeDtypeStruct((tokens, features), x.dtype)] * outputs,
        rings=[
            Ring.allocate(strip_part, stages, STRIPS, shared=False),
            Ring.allocate(weight_parts, stages, STRIPS, shared=True),
        ],
        scratch=pipeline.buffers(STRIPS * slots, (STRIP, COLUMNS), x.dtype),
        tiles=tokens // ROWS * (features // COLUMNS),
        strips=STRIPS,
        name="paired_matmul",
    )
