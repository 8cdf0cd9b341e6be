"""Two projections of one input and what is done to both: queries and keys, or gate and up."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from flaxmodels.layers.fusion import can_fuse, on_own_rows
from flaxmodels.layers.linear import Dense, contract

Arrays = Sequence[jax.Array]

# The name under which the kernel's results are offered to a remat policy, as matmuls' would be.
FUSED_PRODUCTS = "fused_products"


@dataclasses.dataclass(frozen=True)
class Finish:
    """What becomes of the two projections.

    Attributes:
        apply: takes both in float32, and any tables, and works along the last axis alone.
        is_linear: whether its gradient can be had without them.
    """

    apply: Callable[..., Arrays]
    is_linear: bool

    def __call__(self, products: Arrays, tables: Arrays) -> list[jax.Array]:
        if products[0].ndim == 4:
            tables = [table[:, :, None] for table in tables]
        results = self.apply(*(x.astype(jnp.float32) for x in products), *tables)
        return [result.astype(products[0].dtype) for result in results]


def project_pair(
    x: jax.Array, pair: tuple[Dense, Dense], finish: Finish, tables: Arrays = (), *, may_fuse: bool
) -> Arrays:
    """Projects `x` [batch, time, hidden] twice and finishes: in one kernel, on a Hopper GPU.

    `tables` are [batch or 1, time, any], and get no gradient.
    """
    if not (may_fuse and can_fuse(pair[0], x) and _fits_kernel(x, *pair)):
        # Only the products are kept for the backward pass, not their float32 successors.
        return jax.checkpoint(finish, prevent_cse=False)([dense(x) for dense in pair], tables)
    kernels: Arrays = [dense.get_variable("params", "kernel").astype(dense.dtype) for dense in pair]
    return _fused(finish, x.astype(kernels[0].dtype), kernels, list(tables))


def _fits_kernel(x: jax.Array, first: Dense, second: Dense) -> bool:
    from flaxmodels.ops.hopper.paired_matmul import COLUMNS, DEPTH, ROWS

    *heads, width = first.features
    return (
        first.features == second.features
        and not any(dense.use_bias or dense.has_operator() for dense in (first, second))
        and x.shape[1] % ROWS == x.shape[2] % DEPTH == math.prod(first.features) % COLUMNS == 0
        and (not heads or width in (COLUMNS // 2, COLUMNS))
    )


def _run_kernel(
    apply: Callable[..., Arrays], x: jax.Array, kernels: Arrays, tables: Arrays
) -> list:
    from flaxmodels.ops.hopper.paired_matmul import COLUMNS, paired_matmul

    features = kernels[0].shape[1:]
    width = features[1] if len(features) == 2 else COLUMNS

    def head_by_head(first: jax.Array, second: jax.Array, *tables: jax.Array) -> Arrays:
        heads = (slice(start, start + width) for start in range(0, COLUMNS, width))
        results = [apply(first[:, head], second[:, head], *tables) for head in heads]
        return [jnp.concatenate(parts, axis=1) for parts in zip(*results, strict=True)]

    results = on_own_rows(
        lambda rows, weights: paired_matmul(head_by_head, rows[0], weights, rows[1:]),
        [x, *tables],
        [jax.lax.collapse(kernel, 1) for kernel in kernels],
    )
    return [result.reshape(*x.shape[:2], *features) for result in results]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(finish: Finish, x: jax.Array, kernels: Arrays, tables: Arrays) -> Arrays:
    return _run_kernel(finish.apply, x, kernels, tables)


def _fused_and_saved(finish: Finish, x: jax.Array, kernels: Arrays, tables: Arrays) -> tuple:
    kept = 0 if finish.is_linear else 2

    def products_too(*operands: jax.Array) -> Arrays:
        return [*operands[:kept], *finish.apply(*operands)]

    results = [
        checkpoint_name(y, FUSED_PRODUCTS) for y in _run_kernel(products_too, x, kernels, tables)
    ]
    return results[kept:], (x, kernels, tables, results[:kept])


def _fused_gradients(finish: Finish, saved: tuple, d_results: Arrays) -> tuple:
    x, kernels, tables, products = saved
    # The compiler drops this second forward pass, since only its transpose is used.
    like_products, through_products = jax.vjp(
        lambda x, kernels: [contract(x, w, 1, x.dtype, x.dtype) for w in kernels], x, kernels
    )
    products = products or [jnp.zeros_like(y) for y in like_products]
    _, through_finish = jax.vjp(lambda products: finish(products, tables), products)
    return *through_products(*through_finish(d_results)), None


_fused.defvjp(_fused_and_saved, _fused_gradients)
