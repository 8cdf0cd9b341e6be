"""The one table from logical axes to the (replica, fsdp, tensor) mesh."""

import math
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

MESH_AXES = ("replica", "fsdp", "tensor")

LogicalAxes = Sequence[str | None]

# A logical axis that is not listed, such as "layers", "time" or "head_dim", is never split.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("replica", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def partition_spec(
    axes: LogicalAxes, shape: Sequence[int], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """Splits each logical axis over its mesh axes, or keeps it whole if they do not divide it."""
    splittable = set(mesh.axis_names) - set(mesh.manual_axes)

    def mesh_axes(axis: str | None, size: int) -> tuple[str, ...] | None:
        names = tuple(name for name in RULES.get(axis or "", ()) if name in splittable)
        return names if names and size % math.prod(mesh.shape[n] for n in names) == 0 else None

    return PartitionSpec(*map(mesh_axes, axes, shape))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an activation's sharding under `jax.set_mesh`; without a mesh it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, x.shape, mesh))
