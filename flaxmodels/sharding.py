"""The one table from logical axes to the (replica, fsdp, tensor) mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from flaxmodels.errors import UserError

MESH_AXES = ("replica", "fsdp", "tensor")
# Weights are gathered over at most this many devices unless asked, as in UltraBERT's own run.
_MODEL_DEVICES = 16

LogicalAxes = Sequence[str | None]

# A logical axis that is not listed, such as "layers", "time" or "head_dim", is never split.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("replica", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}

# The last axes of each weight, by the end of its path. Other weights are small, and stay whole.
WEIGHT_AXES: dict[tuple[str, str], LogicalAxes] = {
    ("embed_tokens", "embedding"): ("vocab", "embed"),
    ("decoder", "embedding"): ("vocab", "embed"),
    ("q_proj", "kernel"): ("embed", "heads", "head_dim"),
    ("k_proj", "kernel"): ("embed", "heads", "head_dim"),
    ("v_proj", "kernel"): ("embed", "heads", "head_dim"),
    ("o_proj", "kernel"): ("heads", "head_dim", "embed"),
    ("gate_proj", "kernel"): ("embed", "mlp"),
    ("up_proj", "kernel"): ("embed", "mlp"),
    ("down_proj", "kernel"): ("mlp", "embed"),
    ("linear1", "kernel"): ("embed", "mlp"),
    ("linear2", "kernel"): ("mlp", "embed"),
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


def path_names(path: Sequence[Any]) -> tuple[str, ...]:
    """A key path of `jax.tree.map_with_path`, as plain names."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def param_shardings(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """A sharding for each array of a parameter tree, or of a state that holds such trees."""

    def sharding(path: Sequence[Any], array: Any) -> NamedSharding:
        axes = _weight_axes(path_names(path))
        stacked = [None] * (len(array.shape) - len(axes))
        return NamedSharding(mesh, partition_spec([*stacked, *axes], array.shape, mesh))

    return jax.tree.map_with_path(sharding, tree)


def _weight_axes(names: tuple[str, ...]) -> LogicalAxes:
    """A quantized matrix keeps its inputs before its outputs, and splits each as it was."""
    if not (whole := WEIGHT_AXES.get(names[-3:-1])):  # type: ignore[arg-type]
        return WEIGHT_AXES.get(names[-2:], ())  # type: ignore[arg-type]
    inputs, outputs = [axis for axis in whole if axis in RULES][:: -1 if "vocab" in whole else 1]
    return {"values": (inputs, None, outputs), "scales": (inputs, outputs)}.get(names[-1], ())


def batch_shards(mesh: Mesh | AbstractMesh) -> int:
    """Into how many parts the mesh splits a batch."""
    return math.prod(mesh.shape[name] for name in RULES["batch"])


def mesh_shape(
    devices: int, slices: int, platform: str, *, replica: int = -1, fsdp: int = -1, tensor: int = -1
) -> tuple[int, int, int]:
    """The sizes of (replica, fsdp, tensor), with each -1 chosen so that all devices are used."""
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
    """A (replica, fsdp, tensor) mesh over all devices, with the replica axis across slices."""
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
