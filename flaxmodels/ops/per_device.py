"""Runs a kernel on each device's share of its operands, since the compiler cannot split one."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from flaxmodels.ops.mask import Attend, Spec
from flaxmodels.sharding import MESH_AXES, partition_spec


def mesh_of(x: jax.Array) -> AbstractMesh:
    """Returns the ambient mesh, or else the one that `x` lies on, or else an empty one."""
    ambient = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if ambient.empty else ambient


def on_each_device(
    kernel: Callable[..., Any], mesh: AbstractMesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """Returns `shard_map` over those axes of `mesh` that the caller has not mapped already."""
    axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if not axes:
        return kernel
    return jax.shard_map(
        kernel, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False
    )


def repeat(steps: Any, step: Callable[[Any, Any], Any], state: Any, like: jax.Array) -> Any:
    """Runs a `fori_loop` whose state, under a caller's `shard_map`, varies as `like` does."""
    if isinstance(steps, int) and steps == 1:
        return step(0, state)
    return jax.lax.fori_loop(0, steps, step, varying_like(state, like))


def varying_like(tree: Any, like: jax.Array) -> Any:
    """Marks the arrays as varying over the same axes of a caller's `shard_map` as `like` does."""

    def varying(x: jax.Array) -> jax.Array:
        own, wanted = (jax.typeof(y).manual_axis_type.varying for y in (x, like))
        return jax.lax.pcast(x, tuple(wanted - own), to="varying") if wanted - own else x

    return jax.tree.map(varying, tree)


def splitting_axes(mesh: AbstractMesh) -> set[str]:
    """Returns the axes of `mesh` over which an array may still be split."""
    return {name for name, size in mesh.shape.items() if size > 1} - set(mesh.manual_axes)


def knows_shares(mesh: AbstractMesh) -> bool:
    """Returns whether each axis's role is known, from its name or from the arrays' types.

    The axes that a caller's `shard_map` leaves do not count: JAX cannot differentiate a second one.
    """
    axes = splitting_axes(mesh)
    return not mesh.manual_axes and (axes <= set(MESH_AXES) or axes <= set(mesh.explicit_axes))


def attend_on_each_device(
    attend: Attend, query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec
) -> jax.Array:
    """Runs `attend` on each device's rows and heads. Dropout has a key for each row and head."""
    mesh = mesh_of(query)
    rows, _, heads = partition_spec(("batch", "time", "heads"), query.shape, mesh)
    if mesh.explicit_axes:
        rows, _, heads, _ = jax.typeof(query).sharding.spec
    split = PartitionSpec(rows, None, heads)
    tokens = PartitionSpec(rows)
    specs = split, split, split, jax.tree.map(lambda _: tokens, spec)
    if spec.dropout_rng is not None:
        specs = *specs[:3], specs[3].replace(dropout_rng=PartitionSpec(rows, heads))

    # Where devices outnumber the key heads, each gets a copy of the one that its queries use.
    parts = math.prod(mesh.shape[name] for name in jax.tree.leaves(heads))
    if (copies := parts // math.gcd(parts, key.shape[2])) > 1:
        key, value = (_repeat_heads(x, copies) for x in (key, value))
    operands = query, key, value, spec
    if mesh.explicit_axes:
        operands = jax.reshard(operands, jax.tree.map(lambda x: NamedSharding(mesh, x), specs))
    return on_each_device(attend, mesh, specs, split)(*operands)


def _repeat_heads(x: jax.Array, copies: int) -> jax.Array:
    # Unlike `jnp.repeat`, this keeps an explicit sharding.
    repeated = jnp.broadcast_to(x[:, :, :, None], (*x.shape[:3], copies, x.shape[3]))
    return jax.lax.collapse(repeated, 2, 4)
