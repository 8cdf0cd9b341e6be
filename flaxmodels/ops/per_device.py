"""Runs a kernel on each device's share of its operands, since the compiler cannot split one."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh


def mesh_of(x: jax.Array) -> AbstractMesh:
    """The ambient mesh, or else the one that `x` lies on. It is empty if there is neither."""
    ambient = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if ambient.empty else ambient


def on_each_device(
    kernel: Callable[..., Any], mesh: AbstractMesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """`shard_map` over those axes of `mesh` that the caller has not mapped already."""
    axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if not axes:
        return kernel
    return jax.shard_map(
        kernel, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False
    )
