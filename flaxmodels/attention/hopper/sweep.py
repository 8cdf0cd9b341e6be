"""The data movement that the forward and backward kernels share.

A tile of rows stays in shared memory while blocks of columns stream past it. Rows are queries and
columns keys, except in the kernel for the keys' gradients, where they swap. One persistent thread
block per multiprocessor takes tile after tile: a band is only three blocks wide, so a tile's loads
must begin while the tile before it is being computed. One warpgroup loads, and each of the others
computes a strip of the tile.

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

from flaxmodels.attention.hopper.schedule import STRIP, Span

Ref = Any
Carry = TypeVar("Carry")
Operands = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How one kernel cuts up its work and its 227 KB of shared memory."""

    block: int  # Columns per step.
    stages: int  # Blocks of columns in shared memory at once.
    row_stages: int  # Tiles of rows in shared memory at once.
    strips: int = 2  # Computing warpgroups.
    take_turns: bool = False  # Whether strips alternate between softmax and the tensor cores.


class Ring(NamedTuple):
    """Shared-memory buffers that are filled and consumed in rotation."""

    buffers: dict[str, Ref]
    filled: Ref
    freed: Ref

    @classmethod
    def allocate(cls, operands: Operands, shape: tuple[int, ...], consumers: int) -> "Ring":
        """Buffers of `shape` = (stages, copies per stage, tokens per copy)."""
        stages, copies, tokens = shape
        shape = (stages * copies, tokens)
        swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
        buffers = {
            name: plgpu.SMEM((*shape, x.shape[-1]), x.dtype, transforms=swizzled)
            if x.ndim == 4
            else plgpu.SMEM(shape, x.dtype)
            for name, x in operands.items()
        }
        filled = plgpu.Barrier(num_arrivals=len(operands) * copies, num_barriers=stages)
        return cls(buffers, filled, plgpu.Barrier(num_arrivals=consumers, num_barriers=stages))

    @property
    def copies(self) -> int:
        return next(iter(self.buffers.values())).shape[0] // self.filled.shape[0]

    def stage(self, count: jax.Array) -> jax.Array:
        return _divmod(count, self.filled.shape[0])[1]

    def fill(self, count: jax.Array, sources: Callable[[str, int], Ref]) -> None:
        stage = self.stage(count)
        plgpu.barrier_wait(self.freed.at[stage])
        for name, buffer in self.buffers.items():
            for copy in range(self.copies):
                target = buffer.at[stage * self.copies + copy]
                plgpu.copy_gmem_to_smem(sources(name, copy), target, self.filled.at[stage])

    def acquire(self, count: jax.Array, copy: jax.Array | int = 0) -> dict[str, Ref]:
        stage = self.stage(count)
        plgpu.barrier_wait(self.filled.at[stage])
        return {name: x.at[stage * self.copies + copy] for name, x in self.buffers.items()}

    def release(self, count: jax.Array) -> None:
        plgpu.barrier_arrive(self.freed.at[self.stage(count)])


@dataclasses.dataclass(frozen=True)
class Step:
    """One strip against one block of columns. Every group must be acquired and released."""

    first_row: jax.Array
    first_column: jax.Array
    is_plain: jax.Array
    begin_turn: Callable[[], None]
    end_turn: Callable[[], None]
    rings: Sequence[Ring]
    count: jax.Array

    def acquire(self, group: int) -> dict[str, Ref]:
        return self.rings[group].acquire(self.count)

    def release(self, group: int) -> None:
        self.rings[group].release(self.count)


Fold = Callable[[Callable[[Step, Carry], Carry], Carry], Carry]


def sweep(
    compute: Callable[[dict[str, Ref], Fold], Operands],
    rows: Operands,
    columns: Sequence[Operands],
    spans: jax.Array,
    outputs: dict[str, jax.ShapeDtypeStruct],
    *,
    tiling: Tiling,
    name: str,
    multiprocessors: int,
) -> Operands:
    """Runs `compute` on every strip of rows, for every head.

    Args:
        compute: takes the strip's operands (matrices in shared memory, vectors as arrays) and a
            function that folds over its steps. It returns the strip's part of each output.
        rows: the operands that stay.
        columns: the operands that stream, in groups that are acquired and released together.
            If they have more heads than the rows, a strip's steps run through each of its heads.
        spans: the blocks to visit, from `schedule.spans`.
        outputs: their types. A matrix leaves through the buffer of the row operand of its name.
    """
    batch, strips, _ = spans.shape
    heads = max(map(_heads, rows.values()))
    row_matrices = {name: x for name, x in rows.items() if x.ndim == 4}
    streamed = {name: x for group in columns for name, x in group.items()}
    repeats = max(1, max(map(_heads, streamed.values())) // heads)
    tiles = batch * heads * strips // tiling.strips
    workers = min(tiles, multiprocessors)

    def for_each_tile(spans_ref: Ref, visit: Callable[[_Tile], None]) -> None:
        worker = lax.axis_index("worker")

        def next_tile(count: jax.Array, steps_before: jax.Array) -> jax.Array:
            rest, head = _divmod(worker + count * workers, heads)
            row, index = _divmod(rest, strips // tiling.strips)
            own = [spans_ref.at[row, index * tiling.strips + i] for i in range(tiling.strips)]
            start = functools.reduce(jnp.minimum, [span[0] for span in own])
            stop = functools.reduce(jnp.maximum, [span[1] for span in own], start)
            visit(_Tile(row, head, index * tiling.strips, start, stop, count, steps_before))
            return steps_before + repeats * (stop - start)

        lax.fori_loop(0, _divmod(tiles - worker + workers - 1, workers)[0], next_tile, 0)

    def load(refs: _Refs, tile: _Tile) -> None:
        def strip_of(name: str, i: int) -> Ref:
            return _part(refs.rows[name], tile.row, (tile.head, heads), tile.strip + i, STRIP)

        refs.row_ring.fill(tile.count, strip_of)

        @pl.loop(0, repeats)
        def _(repeat: jax.Array) -> None:
            head = (tile.head * repeats + repeat, heads * repeats)

            @pl.loop(tile.start, tile.stop)
            def _(block: jax.Array) -> None:
                def block_of(name: str, _: int) -> Ref:
                    return _part(refs.columns[name], tile.row, head, block, tiling.block)

                for ring in refs.column_rings:
                    ring.fill(tile.step_count(repeat, block), block_of)

    def work(refs: _Refs, tile: _Tile) -> None:
        own = lax.axis_index("warpgroup")
        strip = tile.strip + own
        span = Span(*(refs.spans[tile.row, strip, i] for i in range(4)))
        start = jnp.minimum(span.start, tile.stop)
        stop = jnp.maximum(span.stop, start)

        def begin_turn() -> None:
            if tiling.take_turns:
                plgpu.barrier_wait(refs.turns.at[own])

        def end_turn() -> None:
            if tiling.take_turns:
                plgpu.barrier_arrive(refs.turns.at[_divmod(own + 1, tiling.strips)[1]])

        def fold(body: Callable[[Step, Carry], Carry], carry: Carry) -> Carry:
            def one_head(repeat: jax.Array | int, carry: Carry) -> Carry:
                def step(block: jax.Array) -> Step:
                    is_plain = (span.plain_start <= block) & (block < span.plain_stop)
                    count = tile.step_count(repeat, block)
                    place = strip * STRIP, block * tiling.block
                    return Step(*place, is_plain, begin_turn, end_turn, refs.column_rings, count)

                def skip(block: jax.Array) -> None:
                    for ring in refs.column_rings:
                        ring.acquire(tile.step_count(repeat, block))
                        ring.release(tile.step_count(repeat, block))
                    begin_turn()
                    end_turn()

                pl.loop(tile.start, start)(skip)
                carry = lax.fori_loop(start, stop, lambda i, x: body(step(i), x), carry)
                pl.loop(stop, tile.stop)(skip)
                return carry

            return one_head(0, carry) if repeats == 1 else lax.fori_loop(0, repeats, one_head, carry)

        def own_part(ref: Ref) -> Ref:
            return _part(ref, tile.row, (tile.head, heads), strip, STRIP)

        vectors = {
            name: plgpu.load(own_part(ref), layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
            for name, ref in refs.rows.items()
            if name not in row_matrices
        }
        buffers = refs.row_ring.acquire(tile.count, own)
        for name, result in compute(buffers | vectors, fold).items():
            target = own_part(refs.outputs[name])
            if result.ndim == 1:
                target[...] = result
            else:
                buffers[name][...] = result.astype(target.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffers[name], target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        refs.row_ring.release(tile.count)

    def kernel(*flat: Any) -> None:
        refs = _Refs(*flat)
        own = lax.axis_index("warpgroup")
        rings = (refs.row_ring, *refs.column_rings)
        free_stages = [ring.freed.at[i] for ring in rings for i in range(ring.freed.shape[0])]

        @pl.when(own < tiling.strips)
        def _() -> None:
            if tiling.strips > 1:
                plgpu.set_max_registers({2: 240, 3: 160}[tiling.strips], action="increase")
            for stage in free_stages:
                plgpu.barrier_arrive(stage)
            if tiling.take_turns:
                pl.when(own == 0)(lambda: plgpu.barrier_arrive(refs.turns.at[0]))
            for_each_tile(refs.spans, functools.partial(work, refs))
            if tiling.take_turns:
                pl.when(own == 0)(lambda: plgpu.barrier_wait(refs.turns.at[0]))
            plgpu.wait_smem_to_gmem(0)

        @pl.when(own == tiling.strips)
        def _() -> None:
            if tiling.strips > 1:
                plgpu.set_max_registers({2: 24, 3: 32}[tiling.strips], action="decrease")
            for_each_tile(refs.spans, functools.partial(load, refs))
            for stage in free_stages:
                plgpu.barrier_wait(stage)

    column_shape = (tiling.stages, 1, tiling.block)
    (results,) = plgpu.kernel(
        kernel,
        out_type=(outputs,),
        scratch_types=(
            Ring.allocate(row_matrices, (tiling.row_stages, tiling.strips, STRIP), tiling.strips),
            [Ring.allocate(group, column_shape, tiling.strips) for group in columns],
            plgpu.Barrier(num_barriers=tiling.strips),
        ),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=tiling.strips + 1,
        thread_name="warpgroup",
        kernel_name=name,
        # The rings' barriers order every access to shared memory.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )(rows, streamed, spans)
    return results


class _Refs(NamedTuple):
    rows: dict[str, Ref]
    columns: dict[str, Ref]
    spans: Ref
    outputs: dict[str, Ref]
    row_ring: Ring
    column_rings: Sequence[Ring]
    turns: Ref


class _Tile(NamedTuple):
    row: jax.Array
    head: jax.Array
    strip: jax.Array  # Its first.
    start: jax.Array  # Blocks [start, stop) cover the spans of all its strips.
    stop: jax.Array
    count: jax.Array  # Tiles, and steps, that this thread block has taken before.
    steps_before: jax.Array

    def step_count(self, repeat: jax.Array | int, block: jax.Array) -> jax.Array:
        return self.steps_before + repeat * (self.stop - self.start) + block - self.start


def _heads(operand: Any) -> int:
    return operand.shape[2 if operand.ndim == 4 else 1]


def _part(ref: Ref, row: jax.Array, head: tuple[Any, int], index: jax.Array, size: int) -> Ref:
    """Run `index` of `size` tokens, in the operand's head that serves `head` = (number, of)."""
    own_head = _divmod(head[0], head[1] // _heads(ref))[0]
    tokens = pl.ds(index * size, size)
    return ref.at[row, tokens, own_head] if ref.ndim == 4 else ref.at[row, own_head, tokens]


def _divmod(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """For counts, which are never negative: unsigned division takes fewer instructions."""
    x, by = jnp.asarray(x).astype(jnp.uint32), jnp.uint32(divisor)
    return lax.div(x, by).astype(jnp.int32), lax.rem(x, by).astype(jnp.int32)
