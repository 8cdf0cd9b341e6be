"""The frame of every kernel: one warpgroup loads into rings of buffers while the others compute.

Each multiprocessor runs one persistent thread block that takes tile after tile. Our tiles take only
a few steps, so the loads of one must begin while the one before it is still being computed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from flaxmodels.ops.device import target_device
from flaxmodels.ops.per_device import varying_like

Ref = Any

STRIP = 64  # The rows of one tensor-core instruction, and so of one computing warpgroup.

# Registers for each thread that computes and that loads, by the number of computing warpgroups.
_REGISTERS = {2: (240, 24), 3: (160, 32)}

# No sum crosses warps, and our own barriers order every access to shared memory: `finish_reading`
# stands between each read into registers and whatever writes the buffer next.
_COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
)


def buffers(count: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Returns shared memory for `count` vectors, or matrices laid out for the tensor cores."""
    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM((count, *shape), dtype, transforms=swizzled if len(shape) == 2 else ())


class Ring(NamedTuple):
    """Stages of buffers, filled and consumed in rotation. `count` numbers the fillings."""

    buffers: dict[str, Ref]
    filled: Ref
    freed: Ref

    @classmethod
    def allocate(
        cls, parts: dict[str, jax.ShapeDtypeStruct], stages: int, strips: int, *, shared: bool
    ) -> "Ring":
        """A stage holds each of the `parts` once if strips share it, or else once for each."""
        copies = 1 if shared else strips
        return cls(
            {name: buffers(stages * copies, x.shape, x.dtype) for name, x in parts.items()},
            filled=plgpu.Barrier(num_arrivals=len(parts) * copies, num_barriers=stages),
            freed=plgpu.Barrier(num_arrivals=strips, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        return self.filled.shape[0]

    @property
    def copies(self) -> int:
        return next(iter(self.buffers.values())).shape[0] // self.stages

    def fill(self, count: jax.Array, source: Callable[[str, int], Ref]) -> None:
        """Starts the copies from `source(name, copy)`, once the stage is free."""
        _, stage = divide(count, self.stages)
        plgpu.barrier_wait(self.freed.at[stage])
        for name, buffer in self.buffers.items():
            for copy in range(self.copies):
                target = buffer.at[stage * self.copies + copy]
                plgpu.copy_gmem_to_smem(source(name, copy), target, self.filled.at[stage])

    def acquire(self, count: jax.Array) -> dict[str, Ref]:
        """Waits for a filling. Every strip must acquire and release every one, in order."""
        plgpu.barrier_wait(self.filled.at[divide(count, self.stages)[1]])
        return self.contents(count, afresh_for=count)

    def contents(self, count: jax.Array, *, afresh_for: jax.Array) -> dict[str, Ref]:
        """Returns the buffers of an acquired filling.

        Hoisted out of a loop, the addresses of a matrix's parts take more registers than there
        are. Adding a zero made from the loop's count, `afresh_for`, keeps them inside it.
        """
        _, stage = divide(count, self.stages)
        index = stage if self.copies == 1 else stage * self.copies + own_strip()
        return {
            name: buffer.at[index + (afresh_for >> 31)] for name, buffer in self.buffers.items()
        }

    def release(self, count: jax.Array) -> None:
        plgpu.barrier_arrive(self.freed.at[divide(count, self.stages)[1]])


class Tile(NamedTuple):
    """A tile's number in the whole job, and the tiles and steps its thread block took before."""

    number: jax.Array
    tiles_before: jax.Array
    steps_before: jax.Array


# Takes the kernel's references and a tile, and returns how many steps the tile had.
Role = Callable[[Any, Tile], jax.Array | int]


def launch(
    load: Role,
    compute: Role,
    inputs: Any,
    outputs: Any,
    rings: Any,
    scratch: Any = (),
    *,
    tiles: int,
    strips: int,
    name: str,
) -> Any:
    """Runs both roles on each tile, with references to (inputs, outputs, rings, scratch)."""
    workers = min(tiles, target_device().num_cores or tiles)

    def take_tiles(role: Role, refs: Any) -> None:
        worker = lax.axis_index("worker")

        def take(count: jax.Array, steps: jax.Array) -> jax.Array:
            return steps + role(refs, Tile(worker + count * workers, count, steps))

        lax.fori_loop(0, divide(tiles - worker + workers - 1, workers)[0], take, jnp.int32(0))

    def kernel(*refs: Any) -> None:
        every_ring = jax.tree.leaves(refs[2], is_leaf=lambda node: isinstance(node, Ring))
        stages = [ring.freed.at[stage] for ring in every_ring for stage in range(ring.stages)]

        @pl.when(own_strip() < strips)
        def _() -> None:
            if strips in _REGISTERS:
                plgpu.set_max_registers(_REGISTERS[strips][0], action="increase")
            for freed in stages:
                plgpu.barrier_arrive(freed)
            take_tiles(compute, refs)
            plgpu.wait_smem_to_gmem(0)

        @pl.when(own_strip() == strips)
        def _() -> None:
            if strips in _REGISTERS:
                plgpu.set_max_registers(_REGISTERS[strips][1], action="decrease")
            take_tiles(load, refs)
            for freed in stages:
                plgpu.barrier_wait(freed)

    return call(
        kernel,
        inputs,
        outputs,
        scratch_types=(rings, scratch),
        grid=(workers,),
        grid_names=("worker",),
        num_threads=strips + 1,
        thread_name="warpgroup",
        kernel_name=name,
    )


def call(kernel: Callable[..., None], inputs: Any, outputs: Any, **settings: Any) -> Any:
    """Runs `kernel` on references to the `inputs`, and to new arrays of the types `outputs`."""
    run = plgpu.kernel(kernel, out_type=(outputs,), compiler_params=_COMPILER_PARAMS, **settings)
    return varying_like(run(inputs)[0], jax.tree.leaves(inputs)[0])


def own_strip() -> jax.Array:
    """Returns the number of this warpgroup, which is that of its strip of rows."""
    return lax.axis_index("warpgroup")


def read(ref: Ref, layout: Any, *, from_shared: bool = False) -> jax.Array:
    """Brings global or shared memory to registers."""
    # jax 0.10, which mypy sees and which cannot run the kernels, wants an index too.
    return plgpu.load(ref, layout=layout, optimized=from_shared)  # type: ignore[call-arg]


def finish_reading() -> None:
    """Orders reads of shared memory into registers before any later write to it.

    An arrival at a barrier is not enough, since the copy engine sees memory through another proxy.
    The tensor cores share that proxy, so buffers that only they read are spared this fence.
    """
    plgpu.commit_smem()


def store(result: jax.Array, buffer: Ref, target: Ref) -> None:
    """Starts writing a matrix to global memory through `buffer`."""
    buffer[...] = result.astype(target.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, target)


def divide(count: jax.Array | int, by: int) -> tuple[jax.Array, jax.Array]:
    """Returns the quotient and remainder of a count. Unsigned division takes fewer instructions."""
    operands = jnp.asarray(count).astype(jnp.uint32), jnp.uint32(by)
    return lax.div(*operands).astype(jnp.int32), lax.rem(*operands).astype(jnp.int32)
