"""Flash attention's arithmetic on one strip of rows, forward and backward.

Each side holds a "factor" of the scores (queries or keys) and a "partner" (the output's gradient or
values). The backward pass is symmetric in the two sides, so one body serves either as the rows.
Exponents are in base 2, which the hardware computes directly; so is the saved log-sum-exp.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from flaxmodels.ops.hopper.attention.sweep import Fold, Operands, Step
from flaxmodels.ops.hopper.pipeline import STRIP, Ref, finish_reading, read
from flaxmodels.ops.mask import Window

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
        # The hardware's tanh has 11 bits, which under a cap of 50 would put weights off by 2%.
        rate = 2 * math.log2(math.e) * self.scale / self.soft_cap
        root = lax.rsqrt(1 + jnp.exp2(products * rate))  # Cheaper than a division.
        return 1 - 2 * root * root

    def masked(self, scores: jax.Array, step: Step, columns: dict[str, Ref]) -> jax.Array:
        """Hides what the rows may not see. Most blocks hide nothing, and skip the work."""

        def other_segments(scores: jax.Array) -> jax.Array:
            row_ids = _spread(step.rows["ids"], scores, ROWS)
            column_ids = _spread(_per_column(columns["ids"]), scores, COLUMNS)
            return jnp.where(row_ids == column_ids, scores, -jnp.inf)

        def unless(hides_nothing: jax.Array, hide: Callable[[jax.Array], jax.Array]) -> jax.Array:
            return lax.cond(hides_nothing, lambda x: x, hide, scores)

        if "ids" in columns:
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


def forward(scoring: Scoring, with_logsumexp: bool, rows: dict[str, Any], fold: Fold) -> Operands:
    """Runs the online softmax. Column group 0 has the keys and their ids, and 1 the values."""

    def attend(step: Step, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, row_max, total = state
        keys = step.acquire(0)

        def products(accumulator: Ref) -> jax.Array:
            _multiply("factor", step, keys, accumulator)
            return accumulator[...]

        scores = scoring.capped(pl.run_scoped(products, _accumulator(keys)))
        scores = scoring.masked(scores, step, keys)
        step.release(0)

        new_max = jnp.maximum(row_max, scores.max(COLUMNS) * scoring.gain)
        rescale = jnp.exp2(row_max - new_max)
        weights = jnp.exp2(scores * scoring.gain - _spread(new_max, scores, ROWS))
        total = total * rescale + weights.sum(COLUMNS)
        output *= _spread(rescale, output, ROWS)

        (output,) = _accumulated([output], [weights], [step.acquire(1)["partner"]])
        step.release(1)
        return output, new_max, total

    # A finite first maximum keeps a row that sees nothing at zero, where -inf would make it NaN.
    initial = _zeros(rows["factor"].shape), _per_row(-1e30), _per_row(0.0)
    output, row_max, total = fold(attend, initial)
    total = jnp.maximum(total, 1e-30)
    results = {"factor": output * _spread(1 / total, output, ROWS)}
    if with_logsumexp:
        results["logsumexp"] = row_max + jnp.log2(total)
    return results


def backward(
    scoring: Scoring, wanted: tuple[str, ...], rows: dict[str, Any], fold: Fold
) -> Operands:
    """Returns the gradients of the `wanted` row operands.

    The queries' side also holds "logsumexp", and "delta", the sum of the output × its gradient.
    Where queries are the rows they bring the "output" instead, and "delta" is a further result.
    """
    deltas = {}
    if "output" in rows:
        deltas["delta"] = (rows["output"][...].astype(jnp.float32) * rows["partner"][...]).sum(
            COLUMNS
        )
        finish_reading()

    def accumulate(step: Step, gradients: list[jax.Array]) -> list[jax.Array]:
        columns = step.acquire(0)

        def per_query(name: str, like: jax.Array) -> jax.Array:
            if name in columns:
                return _spread(_per_column(columns[name]), like, COLUMNS)
            return _spread((rows | deltas)[name], like, ROWS)

        def coefficients(products: Ref, d_weights: Ref) -> list[jax.Array]:
            _multiply("factor", step, columns, products)
            if "factor" in wanted:
                _multiply("partner", step, columns, d_weights)
            # The second product stays in flight while the weights are worked out.
            scores = plgpu.wgmma_accumulator_load(products, wait_n=int("factor" in wanted))
            scores = scoring.masked(scoring.capped(scores), step, columns)
            weights = jnp.exp2(scores * scoring.gain - per_query("logsumexp", scores))
            found = {"partner": weights}
            if "factor" in wanted:
                found["factor"] = weights * (d_weights[...] - per_query("delta", scores))
                if scoring.soft_cap is not None:
                    # The slope of tanh, kept finite where the mask has put -inf.
                    found["factor"] *= jnp.maximum(1 - scores * scores, 0)
            return [found[name] for name in wanted]

        found = pl.run_scoped(coefficients, _accumulator(columns), _accumulator(columns))
        gradients = _accumulated(gradients, found, [columns[name] for name in wanted])
        step.release(0)
        return gradients

    zeros = [_zeros(rows[name].shape) for name in wanted]
    gradients = dict(zip(wanted, fold(accumulate, zeros), strict=True))
    if "factor" in wanted:
        gradients["factor"] *= scoring.scale
    return deltas | gradients


def _accumulator(columns: dict[str, Ref]) -> Any:
    return plgpu.ACC((STRIP, columns["factor"].shape[0]))


def _multiply(name: str, step: Step, columns: dict[str, Ref], accumulator: Ref) -> None:
    plgpu.wgmma(accumulator, step.rows[name], columns[name].transpose((1, 0)))


def _accumulated(
    totals: Sequence[jax.Array], coefficients: Sequence[jax.Array], matrices: Sequence[Ref]
) -> list[jax.Array]:
    """Returns each total plus its coefficients times its matrix."""
    rounded = [x.astype(matrices[0].dtype) for x in coefficients]

    def add(accumulators: Sequence[Ref]) -> None:
        for operands in zip(accumulators, rounded, matrices, strict=True):
            plgpu.wgmma(*operands)

    return pl.run_state(add)([plgpu.ACC.init(total) for total in totals])


def _zeros(shape: tuple[int, ...]) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)


def _per_row(value: float) -> jax.Array:
    values = jnp.full(STRIP, value, jnp.float32)
    return plgpu.layout_cast(values, plgpu.Layout.WGMMA.reduce(COLUMNS))


def _per_column(vector: Ref) -> jax.Array:
    return read(vector, plgpu.Layout.WGMMA.reduce(ROWS), from_shared=True)


def _spread(vector: jax.Array, like: jax.Array, axis: int) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [axis])
