"""The data movement that the forward and backward kernels share.

A tile of rows stays in shared memory while blocks of columns stream past it. Rows are queries and
columns keys, except in the kernel for the keys' gradients, where they swap.

Operands are matrices [batch, time, heads, head_dim] or vectors [batch, heads, time].
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from flaxmodels.ops.hopper import pipeline
from flaxmodels.ops.hopper.attention.schedule import Span
from flaxmodels.ops.hopper.pipeline import STRIP, Ref, Ring, Tile, divide

Carry = TypeVar("Carry")
Operands = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How one kernel cuts up its work and its 227 KB of shared memory."""

    block: int  # Columns per step.
    stages: int  # Blocks of columns in shared memory at once.
    row_stages: int  # Tiles of rows in shared memory at once.
    strips: int = 2  # Strips of rows in a tile.
    in_registers: tuple[str, ...] = ()  # Matrices of the rows that move on to registers at once.


class Step(NamedTuple):
    """One strip against one block of columns, whose every group it must acquire and release."""

    first_row: jax.Array
    first_column: jax.Array
    is_plain: jax.Array  # Whether all the rows and columns lie in one segment.
    rows: dict[str, Any]
    rings: Sequence[Ring]
    filling: jax.Array

    def acquire(self, group: int) -> dict[str, Ref]:
        return self.rings[group].acquire(self.filling)

    def release(self, group: int) -> None:
        ring = self.rings[group]
        # Vectors are read into registers, and matrices by the tensor cores.
        if any(buffer.ndim == 2 for buffer in ring.buffers.values()):
            pipeline.finish_reading()
        ring.release(self.filling)


Fold = Callable[[Callable[[Step, Carry], Carry], Carry], Carry]


def sweep(
    body: Callable[[dict[str, Ref], Fold], Operands],
    rows: Operands,
    columns: Sequence[Operands],
    spans: jax.Array,
    outputs: dict[str, jax.ShapeDtypeStruct],
    *,
    tiling: Tiling,
    name: str,
) -> Operands:
    """Runs `body` on every strip of rows, for every head.

    Args:
        body: takes the strip's row operands and a function that folds over its steps, and returns
            the strip's part of each output.
        rows: the operands that stay. Vectors come as arrays, and matrices in shared memory unless
            the tiling says otherwise. The outputs' matrices leave through the same buffers.
        columns: the operands that stream, in groups that are acquired and released together.
            If they have more heads than the rows, a strip's steps run through each of its heads.
        spans: the blocks to visit, from `schedule.spans`.
        outputs: their types.
    """
    batch, strips, _ = spans.shape
    passing = {name: rows[name] for name in tiling.in_registers}
    staying = {name: x for name, x in rows.items() if x.ndim == 4 and name not in passing}
    streamed = {name: x for group in columns for name, x in group.items()}
    heads = max(map(_heads, rows.values()))
    repeats = max(1, max(map(_heads, streamed.values())) // heads)
    tiles_per_row = pl.cdiv(strips, tiling.strips)

    def locate(spans: Ref, tile: Tile) -> _Place:
        rest, head = divide(tile.number, heads)
        row, index = divide(rest, tiles_per_row)
        # A last tile that would overhang the row moves back, and redoes strips of the one before.
        strip = jnp.minimum(index * tiling.strips, strips - tiling.strips)
        own = [spans.at[row, strip + i] for i in range(tiling.strips)]
        start = functools.reduce(jnp.minimum, [span[0] for span in own])
        stop = functools.reduce(jnp.maximum, [span[1] for span in own], start)
        return _Place(row, head, strip, index * tiling.strips, start, stop, tile.steps_before)

    def load(refs: Any, tile: Tile) -> jax.Array:
        (rows, columns, spans), _, rings, _ = refs
        at = locate(spans, tile)

        def strip_of(name: str, i: int) -> Ref:
            return _part(rows[name], at.row, at.head, heads, at.strip + i, STRIP)

        for ring in (*rings["passing"], *rings["staying"]):
            ring.fill(tile.tiles_before, strip_of)

        @pl.loop(0, repeats)
        def load_head(repeat: jax.Array) -> None:
            head = at.head * repeats + repeat

            @pl.loop(at.start, at.stop)
            def load_block(block: jax.Array) -> None:
                def block_of(name: str, _: int) -> Ref:
                    return _part(columns[name], at.row, head, heads * repeats, block, tiling.block)

                for ring in rings["columns"]:
                    ring.fill(at.filling(repeat, block), block_of)

        return repeats * (at.stop - at.start)

    def compute(refs: Any, tile: Tile) -> jax.Array:
        (rows, _, spans), outputs, rings, _ = refs
        (row_ring,), column_rings = rings["staying"], rings["columns"]
        at = locate(spans, tile)
        strip = at.strip + pipeline.own_strip()
        span = Span(*(spans[at.row, strip, field] for field in range(len(Span._fields))))
        start = jnp.minimum(span.start, at.stop)
        stop = jnp.maximum(span.stop, start)

        def own_part(ref: Ref) -> Ref:
            return _part(ref, at.row, at.head, heads, strip, STRIP)

        def fold(visit: Callable[[Step, Carry], Carry], carry: Carry) -> Carry:
            def one_head(repeat: jax.Array | int, carry: Carry) -> Carry:
                def step(block: jax.Array) -> Step:
                    is_plain = (span.plain_start <= block) & (block < span.plain_stop)
                    corner = strip * STRIP, block * tiling.block
                    filling = at.filling(repeat, block)
                    buffers = row_ring.contents(tile.tiles_before, afresh_for=filling)
                    return Step(*corner, is_plain, arrays | buffers, column_rings, filling)

                def skip(block: jax.Array) -> None:
                    for ring in column_rings:
                        ring.acquire(at.filling(repeat, block))
                        ring.release(at.filling(repeat, block))

                pl.loop(at.start, start)(skip)
                carry = lax.fori_loop(start, stop, lambda i, x: visit(step(i), x), carry)
                pl.loop(stop, at.stop)(skip)
                return carry

            if repeats == 1:
                return one_head(0, carry)
            return lax.fori_loop(0, repeats, one_head, carry)

        arrays = {name: _fetch(own_part(ref)) for name, ref in rows.items() if ref.ndim == 3}
        for ring in rings["passing"]:
            arrays |= {name: ref[...] for name, ref in ring.acquire(tile.tiles_before).items()}
            pipeline.finish_reading()
            ring.release(tile.tiles_before)
        buffers = row_ring.acquire(tile.tiles_before)
        results = body(arrays | buffers, fold)

        # A strip that is redone is stored by the tile before, and by that alone.
        @pl.when(strip >= at.first_new_strip)
        def store() -> None:
            exits = iter(buffers.values())
            for name, result in results.items():
                if result.ndim == 1:
                    own_part(outputs[name])[...] = result
                else:
                    pipeline.store(result, next(exits), own_part(outputs[name]))

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        row_ring.release(tile.tiles_before)
        return repeats * (at.stop - at.start)

    def ring(operands: Operands, tokens: int, stages: int, shared: bool) -> Ring:
        parts = {
            name: jax.ShapeDtypeStruct((tokens, *x.shape[3:]), x.dtype)
            for name, x in operands.items()
        }
        return Ring.allocate(parts, stages, tiling.strips, shared=shared)

    rings = {
        "passing": [ring(passing, STRIP, 1, shared=False)] if passing else [],
        "staying": [ring(staying, STRIP, tiling.row_stages, shared=False)],
        "columns": [ring(group, tiling.block, tiling.stages, shared=True) for group in columns],
    }
    return pipeline.launch(
        load,
        compute,
        (rows, streamed, spans),
        outputs,
        rings,
        tiles=batch * heads * tiles_per_row,
        strips=tiling.strips,
        name=name,
    )


class _Place(NamedTuple):
    """Where a tile lies. Blocks [start, stop) cover the spans of all its strips."""

    row: jax.Array
    head: jax.Array
    strip: jax.Array
    first_new_strip: jax.Array
    start: jax.Array
    stop: jax.Array
    steps_before: jax.Array

    def filling(self, repeat: jax.Array | int, block: jax.Array) -> jax.Array:
        return self.steps_before + repeat * (self.stop - self.start) + block - self.start


def _fetch(vector: Ref) -> jax.Array:
    return pipeline.read(vector, plgpu.Layout.WGMMA.reduce(1))


def _heads(operand: Any) -> int:
    return operand.shape[2 if operand.ndim == 4 else 1]


def _part(
    ref: Ref, row: jax.Array, head: jax.Array, heads: int, index: jax.Array, size: int
) -> Ref:
    """Returns run `index` of `size` tokens, in the operand's head that serves `head`."""
    head, _ = divide(head, heads // _heads(ref))
    tokens = pl.ds(index * size, size)
    return ref.at[row, tokens, head] if ref.ndim == 4 else ref.at[row, head, tokens]
