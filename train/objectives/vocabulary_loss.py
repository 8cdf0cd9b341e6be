"""Cross-entropy over the vocabulary, a chunk of tokens at a time.

The gradients are taken in the same pass as the loss, while a chunk's logits are at hand, so the
logits are neither kept nor computed twice. Axes: G groups, one for each device's share of the
batch; T targets in a group; D hidden; V vocabulary.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flaxmodels.layers.linear import contract
from flaxmodels.models.losses import IGNORED
from flaxmodels.sharding import constrain

# 512 MiB of float32 on a device. Smaller chunks spend their time adding up the table's gradient.
CHUNK_LOGITS = 1 << 27


def chunking(targets: int, vocab_size: int) -> tuple[int, int]:
    """Into how many chunks a group's targets go, and how many each holds."""
    chunks = -(-targets // max(CHUNK_LOGITS // vocab_size, 1))
    return chunks, -(-targets // (8 * chunks)) * 8


def summed_cross_entropy(
    hidden: jax.Array, decoder: dict[str, jax.Array], labels: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """The loss of `hidden` [G, T, D], summed over the `labels` [G, T] that are not IGNORED.

    `decoder` has an `embedding` [V, D] and perhaps a `bias` [V]. Matmuls compute in `dtype`.
    """
    groups, targets = labels.shape
    chunks, size = chunking(targets, len(decoder["embedding"]))

    def chunked(x: jax.Array, fill: int) -> jax.Array:
        padding = [(0, 0), (0, chunks * size - targets), (0, 0)][: x.ndim]
        x = jnp.pad(x, padding, constant_values=fill)
        return x.reshape(groups, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    return _loss(chunked(hidden.astype(dtype), 0), decoder, chunked(labels, IGNORED))


@jax.custom_vjp
def _loss(hidden: jax.Array, decoder: dict[str, jax.Array], labels: jax.Array) -> jax.Array:
    decoder = _gathered(decoder, hidden.dtype)
    return jax.lax.map(lambda chunk: _chunk_loss(decoder, *chunk)[0], (hidden, labels)).sum()


def _loss_and_gradients(
    hidden: jax.Array, decoder: dict[str, jax.Array], labels: jax.Array
) -> tuple[jax.Array, Any]:
    dtype, groups = hidden.dtype, hidden.shape[1]
    decoder = _gathered(decoder, dtype)
    outer = functools.partial(contract, axes=(0, 0), dtype=dtype, output_dtype=jnp.float32)

    def step(totals: Any, chunk: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        loss, d_logits = _chunk_loss(decoder, *chunk)
        d_hidden = contract(d_logits, decoder["embedding"], 1, dtype, dtype)
        parts = {"embedding": jax.vmap(outer)(d_logits, chunk[0]), "bias": d_logits.sum(axis=1)}
        # Each group keeps its own sum, so that devices add theirs up once and not every chunk.
        totals = {name: _by_group(total + parts[name]) for name, total in totals.items()}
        return totals, (loss, constrain(d_hidden, "batch", None, None))

    zeros = {name: _by_group(jnp.zeros((groups, *x.shape))) for name, x in decoder.items()}
    totals, (losses, d_hidden) = jax.lax.scan(step, zeros, (hidden, labels))
    return losses.sum(), (d_hidden, {name: total.sum(axis=0) for name, total in totals.items()})


def _scaled(gradients: Any, d_loss: jax.Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda x: (x * d_loss).astype(x.dtype), gradients), None


_loss.defvjp(_loss_and_gradients, _scaled)


def _chunk_loss(
    decoder: dict[str, jax.Array], hidden: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The summed loss, and its gradient with respect to the logits [G, T, V]."""
    logits = contract(hidden, decoder["embedding"], (-1, 1), hidden.dtype, jnp.float32)
    logits = constrain(logits + decoder.get("bias", 0.0), "batch", None, "vocab")
    logits -= logits.max(axis=-1, keepdims=True)
    log_total = jnp.log(jnp.exp(logits).sum(axis=-1))
    # A comparison, unlike a gather, needs no other device's part of the vocabulary.
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    losses = log_total - jnp.where(is_label, logits, 0).sum(axis=-1)
    d_logits = jnp.exp(logits - log_total[..., None]) - is_label
    counted = labels != IGNORED
    return jnp.where(counted, losses, 0).sum(), jnp.where(counted[..., None], d_logits, 0)


def _gathered(decoder: dict[str, jax.Array], dtype: DTypeLike) -> dict[str, jax.Array]:
    return decoder | {"embedding": constrain(decoder["embedding"].astype(dtype), "vocab", None)}


def _by_group(x: jax.Array) -> jax.Array:
    return constrain(x, *("batch", "vocab", None)[: x.ndim])
