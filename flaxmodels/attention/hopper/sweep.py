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

from flaxmodels.attention.hopper.schedule import Span
from flaxmodels.hopper import pipeline
from flaxmodels.hopper.pipeline import STRIP, Ref, Ring, Tile, divide

Carry = TypeVar("Carry")
Operands = dict[str, jax.Array]
EXP = set()


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How one kernel cuts up its work and its 227 KB of shared memory."""

    block: int  # Columns per step.
    stages: int  # Blocks of columns in shared memory at once.
    row_stages: int  # Tiles of rows in shared memory at once.
    strips: int = 2  # Strips of rows in a tile.


class Step(NamedTuple):
    """One strip against one block of columns, whose every group it must acquire and release."""

    first_row: jax.Array
    first_column: jax.Array
    is_plain: jax.Array  # Whether all the rows and columns lie in one segment.
    rows: dict[str, Ref]
    rings: Sequence[Ring]
    filling: jax.Array

    def acquire(self, group: int) -> dict[str, Ref]:
        return self.rings[group].acquire(self.filling)

    def release(self, group: int) -> None:
        self.rings[group].release(self.filling)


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
        rows: the operands that stay. A matrix named "factor" or "partner" is multiplied, and so
            comes in shared memory, through which an output of its name leaves. The others come in
            registers.
        columns: the operands that stream, in groups that are acquired and released together.
            If they have more heads than the rows, a strip's steps run through each of its heads.
        spans: the blocks to visit, from `schedule.spans`.
        outputs: their types.
    """
    batch, strips, _ = spans.shape
    multiplied = {name: x for name, x in rows.items() if name in ("factor", "partner")}
    streamed = {name: x for group in columns for name, x in group.items()}
    heads = _heads(rows["factor"])
    repeats = max(1, _heads(streamed["factor"]) // heads)
    tiles_per_row = pl.cdiv(strips, tiling.strips)

    def locate(spans: Ref, tile: Tile) -> _Place:
        rest, head = divide(tile.number, heads)
        row, index = divide(rest, tiles_per_row)
        strip = jnp.minimum(index * tiling.strips, strips - tiling.strips)
        own = [spans.at[row, strip + i] for i in range(tiling.strips)]
        start = functools.reduce(jnp.minimum, [span[0] for span in own])
        stop = functools.reduce(jnp.maximum, [span[1] for span in own], start)
        return _Place(row, head, strip, start, stop, tile.steps_before)

    def load(refs: Any, tile: Tile) -> jax.Array:
        (rows, columns, spans), _, (row_ring, *column_rings), _ = refs
        at = locate(spans, tile)

        def strip_of(name: str, i: int) -> Ref:
            return _part(rows[name], at.row, at.head, heads, at.strip + i, STRIP)

        if "output" in rows and "prefetch" in EXP:
            plgpu.async_prefetch(rows["output"].at[at.row, pl.ds(at.strip * STRIP, STRIP * tiling.strips), at.head])
        row_ring.fill(tile.tiles_before, strip_of)

        @pl.loop(0, repeats)
        def _(repeat: jax.Array) -> None:
            head = at.head * repeats + repeat

            @pl.loop(at.start, at.stop)
            def _(block: jax.Array) -> None:
                def block_of(name: str, _: int) -> Ref:
                    return _part(columns[name], at.row, head, heads * repeats, block, tiling.block)

                for ring in column_rings:
                    ring.fill(at.filling(repeat, block), block_of)

        return repeats * (at.stop - at.start)

    def compute(refs: Any, tile: Tile) -> jax.Array:
        (rows, _, spans), outputs, (row_ring, *column_rings), _ = refs
        at = locate(spans, tile)
        strip = at.strip + pipeline.own_strip()
        span = Span(*(spans[at.row, strip, field] for field in range(len(Span._fields))))
        start = jnp.minimum(span.start, at.stop)
        stop = jnp.maximum(span.stop, start)

        def own_part(ref: Ref) -> Ref:
            return _part(ref, at.row, at.head, heads, strip, STRIP)

        def fold(visit: Callable[[Step, Carry], Carry], carry: Carry, first=None, last=None) -> Carry:
            def one_head(repeat: jax.Array | int, carry: Carry) -> Carry:
                def step(block: jax.Array) -> Step:
                    is_plain = (span.plain_start <= block) & (block < span.plain_stop)
                    corner = strip * STRIP, block * tiling.block
                    rows = row_ring.contents(tile.tiles_before, afresh_for=at.filling(repeat, block))
                    return Step(*corner, is_plain, rows, column_rings, at.filling(repeat, block))

                def skip(block: jax.Array) -> None:
                    for ring in column_rings:
                        ring.acquire(at.filling(repeat, block))
                        ring.release(at.filling(repeat, block))

                pl.loop(at.start, start)(skip)
                if first:
                    carry = first(step(start), carry)
                carry = lax.fori_loop(start + bool(first), stop, lambda i, x: visit(step(i), x), carry)
                if last:
                    carry = last(step(stop), carry)
                pl.loop(stop, at.stop)(skip)
                return carry

            if repeats == 1:
                return one_head(0, carry)
            return lax.fori_loop(0, repeats, one_head, carry)

        own = {name: pipeline.fetch(own_part(rows[name])) for name in sorted(rows.keys() - multiplied)}
        own |= row_ring.acquire(tile.tiles_before)
        for name, result in body(own, fold).items():
            if name in multiplied:
                pipeline.store(result, own[name], own_part(outputs[name]))
            else:
                own_part(outputs[name])[...] = result
        if "nowait" not in EXP:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        row_ring.release(tile.tiles_before)
        return repeats * (at.stop - at.start)

    def ring(operands: Operands, tokens: int, stages: int, shared: bool) -> Ring:
        parts = {
            name: jax.ShapeDtypeStruct((tokens, *x.shape[3:]), x.dtype)
            for name, x in operands.items()
        }
        return Ring.allocate(parts, stages, tiling.strips, shared=shared)

    rings = [ring(multiplied, STRIP, tiling.row_stages, shared=False)]
    rings += [ring(group, tiling.block, tiling.stages, shared=True) for group in columns]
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
    start: jax.Array
    stop: jax.Array
    steps_before: jax.Array

    def filling(self, repeat: jax.Array | int, block: jax.Array) -> jax.Array:
        return self.steps_before + repeat * (self.stop - self.start) + block - self.start


def _heads(operand: Any) -> int:
    return operand.shape[2 if operand.ndim == 4 else 1]


def _part(
    ref: Ref, row: jax.Array, head: jax.Array, heads: int, index: jax.Array, size: int
) -> Ref:
    """Run `index` of `size` tokens, in the operand's own head that serves `head` of `heads`."""
    head, _ = divide(head, heads // _heads(ref))
    tokens = pl.ds(index * size, size)
    return ref.at[row, tokens, head] if ref.ndim == 4 else ref.at[row, head, tokens]
