"""Pads a call to whole tiles, picks the tilings and ties the kernels into one derivative rule."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from flaxmodels.ops.hopper.attention import kernels, schedule
from flaxmodels.ops.hopper.attention.kernels import Scoring
from flaxmodels.ops.hopper.attention.sweep import Operands, Tiling, sweep
from flaxmodels.ops.hopper.pipeline import STRIP
from flaxmodels.ops.mask import RESIDUALS, Spec, pad_to_multiple, unmatched_padding

TILE = 128  # Lengths are padded to this, the widest block.

SegmentIds = tuple[jax.Array, jax.Array] | None  # The rows', then the columns'.


def attend(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    """Pads a call to whole tiles, and runs the kernels on it."""
    pad = functools.partial(pad_to_multiple, multiple=TILE)
    ids = None
    if spec.keys.segment_ids is not None or key.shape[1] % TILE:
        sides = spec.queries.filled(*query.shape[:2]), spec.keys.filled(*key.shape[:2])
        ids = tuple(jax.tree.map(pad, side).segment_ids for side in sides)
    output = _attend(
        pad(query), pad(key), pad(value), ids, Scoring(spec.window, spec.scale, spec.soft_cap)
    )
    return output[:, : query.shape[1]]


def tiling_for(kernel: str, rows: Operands, columns: Operands, scoring: Scoring) -> Tiling:
    """Returns the fastest tiling found on an H100, or for heads of 256 one that fits."""
    _, length, _, head_dim = rows["factor"].shape
    if head_dim == 256:
        return Tiling(64, stages=2, row_stages=1, strips=2 if kernel == "forward" else 1)
    if kernel == "d_query":
        return Tiling(64, stages=3, row_stages=2, in_registers=("factor", "partner"))
    if kernel == "d_key_value":
        return Tiling(64, stages=2 if "ids" in columns else 3, row_stages=2)
    # A third strip gains about 6%, unless the row's last tile is left to redo more than that.
    # It leaves no registers for a cap.
    if length < 3 * STRIP or -length % (3 * STRIP) > length / 16 or scoring.soft_cap:
        return Tiling(128, stages=2, row_stages=2)
    left, right = scoring.window
    if left is not None and right is not None and left + right <= 512:
        return Tiling(64, stages=4, row_stages=2, strips=3)
    return Tiling(128, stages=2, row_stages=2, strips=3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(
    query: jax.Array, key: jax.Array, value: jax.Array, ids: SegmentIds, scoring: Scoring
) -> jax.Array:
    return _forward(query, key, value, ids, scoring, with_logsumexp=False)["factor"]


def _attend_and_save(
    query: jax.Array, key: jax.Array, value: jax.Array, ids: SegmentIds, scoring: Scoring
) -> tuple[jax.Array, tuple]:
    results = _forward(query, key, value, ids, scoring, with_logsumexp=True)
    output, logsumexp = (checkpoint_name(results[x], RESIDUALS) for x in ("factor", "logsumexp"))
    return output, (query, key, value, ids, output, logsumexp)


def _gradients(scoring: Scoring, saved: tuple, d_output: jax.Array) -> tuple:
    """Queries' and keys' gradients come from separate kernels. That repeats two products, but
    needs no atomic sums, so the gradients are reproducible to the bit."""
    query, key, value, ids, output, logsumexp = saved
    queries = {"factor": query, "partner": d_output, "logsumexp": logsumexp}
    keys = {"factor": key, "partner": value}
    d_queries = _backward("d_query", queries | {"output": output}, keys, ids, scoring, ("factor",))
    queries["delta"] = d_queries["delta"]

    mirrored = dataclasses.replace(scoring, window=scoring.window[::-1])
    # Two accumulators of the largest head size would not fit in registers.
    passes = [("factor",), ("partner",)] if key.shape[-1] == 256 else [("factor", "partner")]
    d_keys: Operands = {}
    for wanted in passes:
        d_keys |= _backward("d_key_value", keys, queries, ids and ids[::-1], mirrored, wanted)
    return d_queries["factor"], d_keys["factor"], d_keys["partner"], None


_attend.defvjp(_attend_and_save, _gradients)


@functools.partial(jax.jit, static_argnames=("scoring", "with_logsumexp"))
def _forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    ids: SegmentIds,
    scoring: Scoring,
    with_logsumexp: bool,
) -> Operands:
    batch, length, heads, _ = query.shape
    outputs = {"factor": jax.ShapeDtypeStruct(query.shape, query.dtype)}
    if with_logsumexp:
        outputs["logsumexp"] = jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)
    compute = functools.partial(kernels.forward, scoring, with_logsumexp)
    columns = [{"factor": key}, {"partner": value}]
    return _launch("forward", compute, {"factor": query}, columns, ids, scoring, outputs)


@functools.partial(jax.jit, static_argnames=("kernel", "scoring", "wanted"))
def _backward(
    kernel: str,
    rows: Operands,
    columns: Operands,
    ids: SegmentIds,
    scoring: Scoring,
    wanted: tuple[str, ...],
) -> Operands:
    outputs = {name: jax.ShapeDtypeStruct(rows[name].shape, rows[name].dtype) for name in wanted}
    if "output" in rows:
        outputs["delta"] = jax.ShapeDtypeStruct(rows["logsumexp"].shape, jnp.float32)
    compute = functools.partial(kernels.backward, scoring, wanted)
    return _launch(kernel, compute, rows, [columns], ids, scoring, outputs)


def _launch(
    kernel: str,
    compute: Callable[..., Operands],
    rows: Operands,
    columns: Sequence[Operands],
    ids: SegmentIds,
    scoring: Scoring,
    outputs: dict[str, jax.ShapeDtypeStruct],
) -> Operands:
    matrices = rows["factor"], columns[0]["factor"]
    row_ids, column_ids = ids or (jnp.ones(x.shape[:2], jnp.int32) for x in matrices)
    if ids is not None:
        rows = rows | {"ids": unmatched_padding(row_ids)[:, None]}
        columns = [columns[0] | {"ids": column_ids[:, None]}, *columns[1:]]
    tiling = tiling_for(kernel, rows, columns[0], scoring)
    spans = schedule.spans(row_ids, column_ids, scoring.window, tiling.block)
    return sweep(
        compute,
        rows,
        columns,
        spans,
        outputs,
        tiling=tiling,
        name=f"attention_{kernel}",
    )
