"""Calls JAX's splash kernels with our own schedules.

`vmap` turns a kernel whose tables differ by row into a loop that copies each row in and out. So
rows are laid end to end instead, as one long row whose schedule never crosses between them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
    DEFAULT_MASK_VALUE,
    SplashAttentionKernel,
)
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from flaxmodels.ops.mask import RESIDUALS, Spec, Window, pad_to_multiple, unmatched_padding
from flaxmodels.ops.tpu.schedule import Visits, find_visits
from flaxmodels.ops.tpu.tiling import Tiling, rows_per_call

# A sink with this score takes no weight from real keys, and all of it from hidden ones, which
# splash scores far lower still. So a query that sees no key yields zeros, and no gradient.
_SINK = -1e30
# An idle step still takes time, and a grid's width is static. So a wide grid is also compiled at
# a half and a quarter of its width, and each batch takes the narrowest that holds its documents.
_WIDE_GRID = 16
_NARROWINGS = (1, 2, 4)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, tiling: Tiling
) -> jax.Array:
    """Returns the attention output [batch, time, heads, head_dim]."""
    batch, length, heads, head_dim = query.shape
    rows = rows_per_call(query, key, spec, tiling)
    pad = functools.partial(pad_to_multiple, multiple=tiling.block)

    def end_to_end(x: jax.Array) -> jax.Array:
        return x.reshape(batch // rows, -1, *x.shape[2:])

    ids = segment_ids = None
    if spec.keys.segment_ids is not None or key.shape[1] % tiling.block:
        filled = spec.queries.filled(batch, length), spec.keys.filled(batch, key.shape[1])
        own, theirs = (tokens.segment_ids for tokens in jax.tree.map(pad, filled))
        segment_ids = splash.SegmentIds(end_to_end(unmatched_padding(own)), end_to_end(theirs))
        ids = (own, theirs) if tiling.follows_segments else None
    scaled = (query.astype(jnp.float32) * spec.scale).astype(query.dtype)
    query, key, value = pad(scaled), pad(key), pad(value)
    lengths = query.shape[1], key.shape[1]

    forward = find_visits(lengths, (tiling.block, tiling.block), spec.window, ids)
    # The kernel for the queries' gradient cannot subdivide a block of keys, so it gets small ones.
    dq = find_visits(lengths, (tiling.block, tiling.compute_block), spec.window, ids)
    visits = forward, dq, forward.transposed()
    # The window compares places in the long row, so each row's queries start where its keys do.
    places = (jnp.arange(rows)[:, None] * lengths[1] + jnp.arange(lengths[0])).ravel()

    def run(narrowing: int, *operands: jax.Array) -> jax.Array:
        tables = _tables(visits, narrowing, rows, tiling.fused_backward)
        kernel = functools.partial(_call, spec, tiling, places)
        if tiling.follows_segments:
            return jax.vmap(kernel)(tables, segment_ids, *operands)
        shared = jax.tree.map(lambda table: table[0], tables)
        return jax.vmap(functools.partial(kernel, shared))(segment_ids, *operands)

    operands = [end_to_end(x).swapaxes(1, 2) for x in (query, key, value)]
    if tiling.follows_segments and forward.width >= _WIDE_GRID:
        fits = jnp.array([[x.fit_in(narrowing) for x in visits] for narrowing in _NARROWINGS])
        branches = [functools.partial(run, narrowing) for narrowing in _NARROWINGS]
        output = jax.lax.switch(fits.all(1).sum() - 1, branches, *operands)
    else:
        output = run(1, *operands)
    return output.swapaxes(1, 2).reshape(batch, -1, heads, head_dim)[:, :length]


def _tables(
    visits: tuple[Visits, Visits, Visits], narrowing: int, rows: int, fused_backward: bool
) -> list[tuple[jax.Array, jax.Array]]:
    """Returns the tables of the forward, dq and dkv kernels, as splash lays them out."""
    forward, dq, dkv = visits
    # The fused kernel stores the queries' gradient by the number of the step.
    by_key = dkv.steps_in_place(rows) if fused_backward else dkv.compact_steps(rows, narrowing)
    by_query = [x.compact_steps(rows, narrowing) for x in (forward, dq)]
    return [*by_query, (by_key.block.mT, by_key.computes.mT)]


def _call(
    spec: Spec,
    tiling: Tiling,
    places: jax.Array,
    tables: list[tuple[jax.Array, jax.Array]],
    segment_ids: splash.SegmentIds | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
) -> jax.Array:
    """Runs splash on one long row, whose operands are [heads, time, head_dim]."""
    has_window = spec.window != (None, None)
    # The leading axis of 1 gives all heads the same schedule.
    forward, dq, dkv = (
        MaskInfo(
            data_next=block[None].astype(jnp.int16),
            block_mask=computes[None].astype(jnp.int8),
            mask_next=None,
            partial_mask_blocks=None,
            q_sequence=places if has_window else None,  # type: ignore[arg-type]
        )
        for block, computes in tables
    )
    kernel: Callable[..., Any] = SplashAttentionKernel(
        forward,
        None if tiling.fused_backward else dq,
        dkv,
        block_sizes=_block_sizes(tiling),
        is_mqa=False,
        save_residuals=False,
        mask_value=DEFAULT_MASK_VALUE,
        attn_logits_soft_cap=spec.soft_cap,
        residual_checkpoint_name=RESIDUALS,
        mask_function=_mask_function(spec.window) if has_window else None,
        interpret=False,
    )
    return kernel(query, key, value, segment_ids, sinks=jnp.full(len(query), _SINK, jnp.float32))


def _block_sizes(tiling: Tiling) -> splash.BlockSizes:
    return splash.BlockSizes(
        block_q=tiling.block,
        block_kv=tiling.block,
        block_kv_compute=tiling.compute_block,
        block_q_dkv=tiling.block,
        block_kv_dkv=tiling.block,
        block_kv_dkv_compute=tiling.compute_block,
        block_q_dq=None if tiling.fused_backward else tiling.block,
        block_kv_dq=None if tiling.fused_backward else tiling.compute_block,
        use_fused_bwd_kernel=tiling.fused_backward,
    )


# Splash's `jit` knows the function by its identity, so the cache spares it a trace for each layer.
@functools.cache
def _mask_function(window: Window) -> Callable[..., Any]:
    return splash.LocalMask((1, 1), window, offset=0).mask_function
