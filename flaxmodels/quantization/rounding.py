"""Quantizes one matrix, from its weights alone and a few of its rows at a time."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.ops.cpu_matmul import computed_once, fused_sums
from flaxmodels.quantization.quantized import SCHEMES, Quantized, Scheme, exact_dot, rotate

_WEIGHTS_AT_ONCE = 2**20
# How far past the last integer a group's largest weight may be put, in the search for its scale.
_OVERSHOOTS = {4: (-1.0, -0.5, 0.0, 0.5, 1.0), 8: (-1.0,)}


def quantize_matrix(read: Callable[[int, int], np.ndarray], like: Quantized) -> Quantized:
    """Quantizes one layer into NumPy arrays, of the shapes that `like` has.

    `read(start, stop)` gives rows of the matrix, laid out as in PyTorch: [outputs, inputs].
    """
    inputs, outputs = like.gains.shape[-1], like.scales.shape[-1]
    count = min(outputs, max(_WEIGHTS_AT_ONCE // inputs, 64))

    def blocks() -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, outputs, count):
            rows = read(start, min(start + count, outputs))
            # Rows of zeros count for nothing, and spare the last block a compilation.
            yield start, np.pad(rows, [(0, count - len(rows)), (0, 0)])

    statistic = _column_shares if like.direction is None else _column_sums
    totals = sum(np.asarray(statistic(rows), np.float64) for _, rows in blocks())
    # Random signs keep the rotation from gathering a row's mean into one weight.
    gains = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), inputs)
    direction = None
    if like.direction is None:
        # Small columns tend to meet large activations, so each is brought to the same size.
        gains *= np.sqrt(totals / outputs)
    else:
        # Final hidden states lie far out along the mean embedding, and magnify any error there.
        direction = np.float32(totals / (np.linalg.norm(totals) or 1))

    values = np.empty(like.values.shape[-3:], np.int32)
    scales = np.empty(like.scales.shape[-2:], jnp.bfloat16)
    along = None if direction is None else np.empty(outputs, np.float32)
    for start, rows in blocks():
        parts = _round(rows, gains, direction, SCHEMES[like.scheme])
        for whole, part in zip(
            *map(jax.tree.leaves, ((values, scales, along), parts)), strict=True
        ):
            whole[..., start : start + count] = np.asarray(part)[..., : outputs - start]
    return like.replace(values=values, scales=scales, gains=gains, direction=direction, along=along)


@jax.jit
def _column_sums(rows: jax.Array) -> jax.Array:
    return rows.sum(axis=0, dtype=jnp.float32)


@jax.jit
def _column_shares(rows: jax.Array) -> jax.Array:
    """Returns each column's sum of squares, once every row has been normalized."""
    squares = computed_once(jnp.square(rows.astype(jnp.float32)))
    return exact_dot(_inverse(squares.mean(axis=1)), squares)


@functools.partial(jax.jit, static_argnums=3)
def _round(
    rows: jax.Array, gains: jax.Array, direction: jax.Array | None, scheme: Scheme
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the `values`, `scales` and `along` of some rows."""
    rows, along = rows.astype(jnp.float32), None
    if direction is not None:
        along = exact_dot(rows, direction)
        rows -= along[:, None] * direction
    rotated = rotate(rows * computed_once(_inverse(gains)))
    groups = computed_once(rotated.T.reshape(-1, scheme.group, len(rows)))
    scales = _best_scales(groups, scheme.bits).astype(jnp.bfloat16)
    integers = _nearest(groups, scales.astype(jnp.float32), scheme.bits)
    if direction is not None and along is not None:
        rounded = jax.lax.collapse(integers * scales[:, None], 0, 2)
        along -= exact_dot(rotate(direction * gains), rounded)

    fields = integers.astype(jnp.int32).reshape(len(groups), -1, scheme.per_word, len(rows))
    shifts = scheme.bits * jnp.arange(scheme.per_word)[:, None]
    return ((fields & (2**scheme.bits - 1)) << shifts).sum(axis=2), scales, along


def _best_scales(groups: jax.Array, bits: int) -> jax.Array:
    """Returns the scale of least squared error among a few, for groups [groups, group, outputs].

    A scale has a sign, so that the largest weight goes to the side that has one more integer.
    """
    low, high = groups.min(axis=1), groups.max(axis=1)
    largest = jnp.where(high > -low, high, low)
    best, explained = jnp.zeros_like(largest), jnp.zeros_like(largest)
    for overshoot in _OVERSHOOTS[bits]:
        integers = _nearest(groups, largest / -(2 ** (bits - 1) + overshoot), bits)
        agreement = _group_sums(integers * groups)
        fitted = agreement * _inverse(_group_sums(integers * integers))
        best = jnp.where(fitted * agreement < explained, best, fitted)
        explained = jnp.maximum(explained, fitted * agreement)
    return best


def _group_sums(terms: jax.Array) -> jax.Array:
    (parts,) = fused_sums([terms.reshape(len(terms), -1, 8, terms.shape[-1])], axis=2)
    return parts.sum(axis=1)


def _nearest(groups: jax.Array, scales: jax.Array, bits: int) -> jax.Array:
    most = 2 ** (bits - 1)
    return jnp.clip(jnp.round(groups * computed_once(_inverse(scales))[:, None]), -most, most - 1)


def _inverse(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, 1 / x)
