"""The one table from logical axes to the (replica, fsdp, tensor) mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from flaxmodels.axes import weight_axes
from flaxmodels.errors import UserError

MESH_AXES = ("replica", "fsdp", "tensor")
# Weights are gathered over at most this many devices unless asked, as in UltraBERT's own run.
_MODEL_DEVICES = 16

LogicalAxes = Sequence[str | None]

# A logical axis that is not listed, such as "layers", "time" or "head_dim", is never split.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("replica", "fsdp"),
    **dict.fromkeys(["embed", "features"], ("fsdp",)),
    **dict.fromkeys(["heads", "kv_heads", "mlp", "head_mlp", "vocab"], ("tensor",)),
}


def partition_spec(
    axes: LogicalAxes, shape: Sequence[int], mesh: Mesh | AbstractMesh
) -> PartitionSpec:
    """Splits each logical axis over its mesh axes, if they divide it and are not yet taken."""
    free = set(mesh.axis_names) - set(mesh.manual_axes)

    def mesh_axes(axis: str | None, size: int) -> tuple[str, ...] | None:
        names = tuple(name for name in RULES.get(axis or "", ()) if name in free)
        if not names or size % math.prod(mesh.shape[name] for name in names):
            return None
        free.difference_update(names)
        return names

    return PartitionSpec(*map(mesh_axes, axes, shape))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an activation's sharding under `jax.set_mesh`; without a mesh it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or not mesh.are_all_axes_auto:
        return x
    return jax.lax.with_sharding_constraint(x, partition_spec(axes, x.shape, mesh))


def path_names(path: Sequence[Any]) -> tuple[str, ...]:
    """Returns a key path of `jax.tree.map_with_path`, as plain names."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def param_shardings(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """Returns a sharding for each array of a parameter tree, or of a state that holds such trees.

    A large array whose module is not in `axes.WEIGHT_AXES` is refused.
    """

    def sharding(path: Sequence[Any], array: Any) -> NamedSharding:
        names = path_names(path)
        axes = weight_axes(names, array.shape)
        # Gathering a vector would cost more than holding it does.
        is_vector = names[-1:] in (("bias",), ("scale",))
        return NamedSharding(mesh, partition_spec(() if is_vector else axes, array.shape, mesh))

    return jax.tree.map_with_path(sharding, tree)


def batch_shards(mesh: Mesh | AbstractMesh) -> int:
    """Returns into how many parts the mesh splits a batch."""
    return math.prod(mesh.shape[name] for name in RULES["batch"])


def mesh_shape(
    devices: int, slices: int, platform: str, *, replica: int = -1, fsdp: int = -1, tensor: int = -1
) -> tuple[int, int, int]:
    """Returns the sizes of (replica, fsdp, tensor), with each -1 chosen to use all devices."""
    asked = f"replica={replica}, fsdp={fsdp}, tensor={tensor}"
    if tensor == -1:
        tensor = 1 if -1 in (replica, fsdp) else max(devices // max(replica * fsdp, 1), 1)
    if min(abs(replica), abs(fsdp), tensor) < 1 or min(replica, fsdp) < -1:
        raise UserError(f"A mesh axis is 1 or more, or -1 to have it chosen, but {asked}.")
    if fsdp == -1 and replica == -1:
        fsdp = math.gcd(devices // slices // tensor, max(_MODEL_DEVICES // tensor, 1))
    elif fsdp == -1:
        fsdp = max(devices // (replica * tensor), 1)
    if replica == -1:
        replica = devices // (fsdp * tensor)
    if replica * fsdp * tensor != devices:
        raise UserError(f"A mesh of {asked} does not fit the number of devices, {devices}.")
    if replica % slices and platform == "tpu":
        raise UserError(
            f"Only the replica axis crosses slices, so it must be a multiple of their number, "
            f"{slices}, not {replica}."
        )
    return replica, fsdp, tensor


def make_mesh(
    *, replica: int = -1, fsdp: int = -1, tensor: int = -1, devices: Sequence[Any] | None = None
) -> Mesh:
    """Returns a (replica, fsdp, tensor) mesh, with the replica axis across slices.

    Args:
        replica: how many copies of the weights there are. Any axis of -1 is chosen.
        fsdp: over how many devices each copy is split, to be gathered for use.
        tensor: over how many devices the heads, the MLP and the vocabulary are split.
        devices: by default all of them.
    """
    devices = jax.devices() if devices is None else devices
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    replica, fsdp, tensor = mesh_shape(
        len(devices), slices, devices[0].platform, replica=replica, fsdp=fsdp, tensor=tensor
    )
    if replica % slices:
        slices = 1  # Each GPU node counts as a slice, but any axis may cross nodes.
    in_slice = (replica // slices, fsdp, tensor)
    if slices == 1:
        grid = mesh_utils.create_device_mesh(in_slice, devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_hybrid_device_mesh(
            in_slice, (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    return Mesh(grid, MESH_AXES, axis_types=(jax.sharding.AxisType.Auto,) * len(MESH_AXES))
