"""The task heads' losses: float32 means over the targets that count, and 0 if none does."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flaxmodels.errors import UserError

IGNORED = -100


def cross_entropy(logits: jax.Array, labels: ArrayLike, real: ArrayLike = True) -> jax.Array:
    """Returns the mean loss of `logits` [..., classes] at the `real` places with a label.

    A label of IGNORED does not count, and one that is no class gives NaN.
    """
    labels = _shaped(labels, logits.shape[:-1])
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UserError(f"labels must be integer class ids, not {labels.dtype}.")
    counted = (labels != IGNORED) & real
    targets = jnp.where(counted, labels, 0)[..., None]
    chosen = jnp.take_along_axis(logits, jnp.maximum(targets, 0), axis=-1, mode="fill")
    # Subtracting first keeps the digits that logits far from zero would lose.
    highest = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    losses = jnp.log(jnp.exp(logits - highest).sum(axis=-1, keepdims=True)) - (chosen - highest)
    return _mean(jnp.where(targets < 0, jnp.nan, losses)[..., 0], counted)


def next_token_labels(labels: ArrayLike, segments: jax.Array) -> jax.Array:
    """Returns for each token the next one's label, if `segments` puts both in one text."""
    continues = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] != 0)
    shifted = jnp.where(continues, _shaped(labels, segments.shape)[:, 1:], IGNORED)
    return jnp.pad(shifted, ((0, 0), (0, 1)), constant_values=IGNORED)


def sequence_loss(
    logits: jax.Array, labels: ArrayLike, real: jax.Array, problem_type: str | None
) -> jax.Array:
    """Returns the loss of `logits` [..., labels] over the `real` texts.

    Without a `problem_type`, the labels' dtype implies one.
    """
    labels = jnp.asarray(labels)
    if problem_type is None and logits.shape[-1] == 1:
        problem_type = "regression"
    elif problem_type is None and jnp.issubdtype(labels.dtype, jnp.integer):
        problem_type = "single_label_classification"
    if problem_type == "single_label_classification":
        return cross_entropy(logits, labels, real)
    targets = _shaped(labels, logits.shape).astype(jnp.float32)
    if problem_type == "regression":
        return _mean(jnp.square(logits - targets), real[..., None])
    counted = real[..., None] & (targets != IGNORED)
    return _mean(jax.nn.softplus(logits) - targets * logits, counted)


def position_loss(
    logits: jax.Array, positions: ArrayLike, segments: jax.Array, packed: bool
) -> jax.Array:
    """Returns the cross-entropy of `positions` [batch] or [batch, texts], each within its text.

    A position on padding or past the row is ignored. A negative one marks an unused slot of a
    `packed` row, and otherwise means the first token, as in transformers.
    """
    batch, length = logits.shape
    positions = jnp.asarray(positions)
    if positions.shape[:1] != (batch,) or positions.ndim > 2:
        raise UserError(f"Answer positions need a row for each of {batch}, not {positions.shape}.")
    positions = positions.reshape(batch, -1)
    stand_in = length if packed else jnp.argmax(segments > 0, axis=1, keepdims=True)
    positions = jnp.where(positions < 0, stand_in, positions)
    text = jnp.take_along_axis(segments, positions, axis=1, mode="fill", fill_value=0)
    own = segments[:, None] == text[..., None]
    candidates = jnp.where(own, logits[:, None], jnp.finfo(jnp.float32).min)
    return cross_entropy(candidates, positions, text > 0)


def _shaped(labels: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    labels = jnp.asarray(labels)
    if labels.squeeze().shape != tuple(size for size in shape if size != 1):
        raise UserError(f"labels must have the shape {shape}, not {labels.shape}.")
    return labels.reshape(shape)


def _mean(losses: jax.Array, counted: jax.Array) -> jax.Array:
    counted = jnp.broadcast_to(counted, losses.shape)
    return jnp.where(counted, losses, 0).sum() / jnp.maximum(counted.sum(), 1)
