"""Two projections of one input and what is done to both: queries and keys, or gate and up."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from flaxmodels import hopper
from flaxmodels.layers.linear import Dense, contract
from flaxmodels.per_device import mesh_of, on_each_device
from flaxmodels.sharding import partition_spec

# Takes both projections and any tables, and works along the last axis alone.
Finish = Callable[..., Sequence[jax.Array]]


def project_pair(
    x: jax.Array,
    pair: tuple[Dense, Dense],
    finish: Finish,
    tables: Sequence[jax.Array] = (),
    *,
    may_fuse: bool,
) -> Sequence[jax.Array]:
    """`finish(first(x), second(x), *tables)`, which a Hopper GPU does in one kernel.

    `x` is [batch, time, hidden], and `tables` are [batch or 1, time, any].
    """
    if not (may_fuse and _fits_kernel(x, *pair)):
        return _finished(finish, [dense(x) for dense in pair], tables)
    kernels = [dense.get_variable("params", "kernel").astype(dense.dtype) for dense in pair]
    return _fused(finish, x.astype(kernels[0].dtype), kernels, tables)


def _finished(
    finish: Finish, products: Sequence[jax.Array], tables: Sequence[jax.Array]
) -> list[jax.Array]:
    if products[0].ndim == 4:
        tables = [table[:, :, None] for table in tables]
    wide = [product.astype(jnp.float32) for product in products]
    return [result.astype(products[0].dtype) for result in finish(*wide, *tables)]


def _fits_kernel(x: jax.Array, first: Dense, second: Dense) -> bool:
    if hopper.unavailable(first.dtype) or first.is_initializing():
        return False
    from flaxmodels.hopper.paired_matmul import COLUMNS, DEPTH, ROWS

    *heads, width = first.features
    return (
        first.features == second.features
        and not (first.use_bias or second.use_bias)
        and mesh_of(x).shape.get("tensor", 1) == 1
        and x.shape[1] % ROWS == x.shape[2] % DEPTH == math.prod(first.features) % COLUMNS == 0
        and (not heads or width in (COLUMNS // 2, COLUMNS))
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(
    finish: Finish, x: jax.Array, kernels: Sequence[jax.Array], tables: Sequence[jax.Array]
) -> list[jax.Array]:
    from flaxmodels.hopper.paired_matmul import COLUMNS, paired_matmul

    features = kernels[0].shape[1:]
    width = features[1] if len(features) == 2 else COLUMNS

    def head_by_head(first: jax.Array, second: jax.Array, *tables: jax.Array) -> list[jax.Array]:
        heads = (slice(start, start + width) for start in range(0, COLUMNS, width))
        results = [finish(first[:, head], second[:, head], *tables) for head in heads]
        return [jnp.concatenate(parts, axis=1) for parts in zip(*results, strict=True)]

    def on_one_device(
        x: jax.Array, kernels: Sequence[jax.Array], tables: Sequence[jax.Array]
    ) -> list[jax.Array]:
        rows = functools.partial(jax.lax.collapse, start_dimension=0, stop_dimension=2)
        weights = [kernel.reshape(len(kernel), -1) for kernel in kernels]
        results = paired_matmul(head_by_head, rows(x), weights, [rows(t) for t in tables])
        return [result.reshape(*x.shape[:2], *features) for result in results]

    mesh = mesh_of(x)
    by_row, *by_table_row = (partition_spec(("batch",), y.shape, mesh) for y in (x, *tables))
    specs = by_row, PartitionSpec(), by_table_row
    return on_each_device(on_one_device, mesh, specs, by_row)(x, kernels, list(tables))


@_fused.defjvp
def _(finish: Finish, primals: tuple, tangents: tuple) -> tuple:
    def unfused(x: jax.Array, kernels: Sequence[jax.Array], tables: Sequence[jax.Array]) -> list:
        return _finished(finish, [contract(x, w, 1, x.dtype, x.dtype) for w in kernels], tables)

    return jax.jvp(unfused, primals, tangents)
