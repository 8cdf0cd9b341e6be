"""Flash attention's arithmetic on one strip of rows, forward and backward.

Exponents are in base 2, which the hardware computes directly; so is the saved log-sum-exp.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from flaxmodels.attention.hopper.sweep import EXP, Fold, Operands, Step
from flaxmodels.attention.spec import Window
from flaxmodels.hopper.pipeline import STRIP, Ref

ROWS, COLUMNS = 0, 1


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How products become scores. The window is as the rows see it."""

    window: Window
    scale: float
    soft_cap: float | None

    @property
    def gain(self) -> float:
        """Takes `capped` products to exponents. It comes last, to fuse with a subtraction."""
        return (self.soft_cap or self.scale) * math.log2(math.e)

    def capped(self, products: jax.Array) -> jax.Array:
        if self.soft_cap is None:
            return products
        return jnp.tanh(products * (self.scale / self.soft_cap))

    def masked(
        self, scores: jax.Array, step: Step, rows: dict[str, Ref], columns: dict[str, Ref]
    ) -> jax.Array:
        """Hides what the rows may not see. Most blocks hide nothing, and skip the work."""

        def other_segments(scores: jax.Array) -> jax.Array:
            row_ids = _spread(rows["ids"], scores, ROWS)
            column_ids = _spread(_per_column(columns["ids"]), scores, COLUMNS)
            return jnp.where(row_ids == column_ids, scores, -jnp.inf)

        def unless(hides_nothing: jax.Array, hide: Callable[[jax.Array], jax.Array]) -> jax.Array:
            return lax.cond(hides_nothing, lambda x: x, hide, scores)

        if "ids" in rows:
            scores = unless(step.is_plain, other_segments)
        left, right = self.window
        offset = step.first_row - step.first_column
        if left is not None:
            low = offset - left
            scores = unless(low <= 1 - STRIP, functools.partial(_keep_diagonals, lax.ge, low))
        if right is not None:
            high, last = offset + right, scores.shape[COLUMNS] - 1
            scores = unless(high >= last, functools.partial(_keep_diagonals, lax.le, high))
        return scores


def _keep_diagonals(compare: Callable, limit: jax.Array, scores: jax.Array) -> jax.Array:
    """Keeps the scores where `compare(column - row, limit)`."""
    # One register tile at a time: a full `column - row` would hold a register for every score.
    row, column = (
        plgpu.broadcasted_iota(jnp.int32, (STRIP, 8), axis, layout=plgpu.Layout.WGMMA)
        for axis in (ROWS, COLUMNS)
    )
    diagonal = column - row
    tiles = [
        jnp.where(compare(diagonal, limit - first), scores[:, first : first + 8], -jnp.inf)
        for first in range(0, scores.shape[COLUMNS], 8)
    ]
    return jnp.concatenate(tiles, COLUMNS)


def forward(scoring: Scoring, with_logsumexp: bool, rows: dict[str, Ref], fold: Fold) -> Operands:
    """Online softmax. Column group 0 holds the keys and their ids, group 1 the values."""
    query = rows["factor"][...] if "rs" in EXP else rows["factor"]

    def softmax(step, keys, products, peak, total):
        scores = scoring.masked(scoring.capped(products), step, rows, keys)
        step.release(0)
        new_peak = jnp.maximum(peak, scores.max(COLUMNS) * scoring.gain)
        decay = jnp.exp2(peak - new_peak)
        weights = jnp.exp2(scores * scoring.gain - _spread(new_peak, scores, ROWS))
        return weights, decay, new_peak, total * decay + weights.sum(COLUMNS)

    def score(step, peak, total, meanwhile=None):
        keys = step.acquire(0)

        def products(accumulator: Ref) -> jax.Array:
            plgpu.wgmma(accumulator, query, keys["factor"].transpose((1, 0)))
            if meanwhile:
                meanwhile()
            return plgpu.wgmma_accumulator_load(accumulator, wait_n=int(bool(meanwhile)))

        return softmax(step, keys, pl.run_scoped(products, plgpu.ACC((STRIP, keys["factor"].shape[0]))), peak, total)

    def add(step, output, weights):
        value = (step.rings[1].contents(step.filling) if "overlap" in EXP else step.acquire(1))["partner"]
        output = pl.run_state(lambda out: plgpu.wgmma(out, weights, value))(plgpu.ACC.init(output))
        step.release(1)
        return output

    def attend(step: Step, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, peak, total = state
        weights, decay, peak, total = score(step, peak, total)
        return add(step, output * _spread(decay, output, ROWS), weights.astype(query.dtype)), peak, total

    def first(step, state):
        weights, _, peak, total = score(step, *state[1:])
        step.acquire(1)
        return state[0], weights.astype(query.dtype), peak, total

    def overlapped(step, state):
        output, pending, peak, total = state
        before = step._replace(filling=step.filling - 1)
        value = step.rings[1].contents(before.filling)["partner"]

        def both(out):
            found = score(step, peak, total, lambda: plgpu.wgmma(out, pending, value))
            found = lax.optimization_barrier(found)
            step.acquire(1)
            return found, out[...]

        def scoped(out):
            out[...] = output
            return both(out)

        (weights, decay, peak, total), output = pl.run_scoped(scoped, plgpu.ACC(output.shape))
        before.release(1)
        return output * _spread(decay, output, ROWS), weights.astype(query.dtype), peak, total

    def last(step, state):
        return add(step._replace(filling=step.filling - 1), *state[:2]), *state[2:]

    # A finite first peak keeps a row that sees nothing at zero, where -inf would make it NaN.
    initial = _zeros(query.shape), _per_row(-1e30), _per_row(0.0)
    output, peak, total = fold(overlapped, initial, first, last) if "overlap" in EXP else fold(attend, initial)
    total = jnp.maximum(total, 1e-30)
    results = {"factor": output * _spread(1 / total, output, ROWS)}
    if with_logsumexp:
        results["logsumexp"] = peak + jnp.log2(total)
    return results


def backward(
    scoring: Scoring, wanted: tuple[str, ...], rows: dict[str, Ref], fold: Fold
) -> Operands:
    """The gradients of the `wanted` row operands.

    Both sides hold a "factor" of the scores (queries or keys) and a "partner" whose product is the
    weights' gradient (the output's gradient or values), so one body serves either as the rows.
    The queries' side also holds "logsumexp" and "delta", the sum of output × its gradient.
    """
    dtype = rows["factor"].dtype
    results = {}
    if "rs" in EXP:
        rows = rows | {name: rows[name][...] for name in ("factor", "partner")}
    if "output" in rows:
        d_output = rows["partner"][...]
        results["delta"] = (rows["output"].astype(jnp.float32) * d_output).sum(COLUMNS)
        rows = rows | results

    def accumulate(step: Step, gradients: Operands) -> Operands:
        columns = step.acquire(0)
        shape = (STRIP, columns["factor"].shape[0])

        def per_query(name: str, like: jax.Array) -> jax.Array:
            if name in rows:
                return _spread(rows[name], like, ROWS)
            return _spread(_per_column(columns[name]), like, COLUMNS)

        def multiply(name: str, accumulator: Ref) -> None:
            plgpu.wgmma(accumulator, (rows if "rs" in EXP or "hoist" in EXP else step.rows)[name], columns[name].transpose((1, 0)))

        def coefficients(products: Ref, d_weights: Ref) -> Operands:
            multiply("factor", products)
            if "factor" in wanted:
                multiply("partner", d_weights)
            capped = scoring.capped(
                plgpu.wgmma_accumulator_load(products, wait_n=int("factor" in wanted and "waitall" not in EXP))
            )
            scores = scoring.masked(capped, step, rows, columns)
            weights = jnp.exp2(scores * scoring.gain - per_query("logsumexp", scores))
            if "round" in EXP:
                weights = lax.optimization_barrier(weights.astype(dtype))
            if "bar" in EXP:
                weights = lax.optimization_barrier(weights)
            found = {"partner": weights}
            if "factor" in wanted:
                found["factor"] = weights * (d_weights[...] - per_query("delta", scores))
                if scoring.soft_cap is not None:
                    found["factor"] *= jnp.maximum(1 - scores * scores, 0)
            return {name: found[name].astype(dtype) for name in wanted}

        found = pl.run_scoped(coefficients, plgpu.ACC(shape), plgpu.ACC(shape))

        def add(accumulators: dict[str, Ref]) -> None:
            for name in wanted:
                plgpu.wgmma(accumulators[name], found[name], columns[name])

        gradients = pl.run_state(add)({name: plgpu.ACC.init(gradients[name]) for name in wanted})
        step.release(0)
        return gradients

    gradients = fold(accumulate, {name: _zeros(rows[name].shape) for name in wanted})
    if "factor" in wanted:
        gradients["factor"] *= scoring.scale
    return results | gradients


def _zeros(shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def _per_row(value: float) -> jax.Array:
    values = jnp.full(STRIP, value, jnp.float32)
    return plgpu.layout_cast(values, plgpu.Layout.WGMMA.reduce(COLUMNS))


def _per_column(vector: Ref) -> jax.Array:
    return plgpu.load(vector, layout=plgpu.Layout.WGMMA.reduce(ROWS))


def _spread(vector: jax.Array, like: jax.Array, axis: int) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [axis])
