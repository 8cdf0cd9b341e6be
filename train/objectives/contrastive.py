"""InfoNCE over a whole batch: each query must pick its document from all devices' documents.

Axes: M micro-batches, E examples in one, K texts in an example (a query, its document, then hard
negatives), N = M × E × (K - 1) documents, D width.
"""

import jax
import jax.numpy as jnp

from flaxmodels.sharding import constrain
from flaxmodels.train.objectives.base import Batch, Terms
from flaxmodels.train.objectives.records import taken

_SEEDS = (0x9E3779B1, 0x85EBCA77)


def info_nce(vectors: jax.Array, batches: Batch) -> Terms:
    """Returns the summed loss of unit `vectors` [M, E, K, D], and how many queries picked rightly.

    A text of `batches` counts once however often it occurs. It is no negative for a query that it
    equals, nor for one that it answers anywhere in the batch.
    """
    keys = jax.vmap(_text_keys)(batches)
    documents = constrain(vectors[:, :, 1:].reshape(-1, vectors.shape[-1]), None, None)
    document_keys = constrain(keys[:, :, 1:].reshape(-1, len(_SEEDS)), None, None)
    first = _first_occurrences(document_keys)
    distinct = (first == jnp.arange(len(first))) & (batches["lengths"][:, :, 1:].ravel() > 0)
    listed = first.reshape(*vectors.shape[:2], -1)
    query_keys, answers = keys[:, :, 0].reshape(-1, len(_SEEDS)), listed[..., 0].ravel()

    @jax.checkpoint  # Scores are [E, N] for each micro-batch, and never kept.
    def part(inputs: tuple[jax.Array, ...]) -> Terms:
        queries, own_keys, own, temperature, shares, real = inputs
        columns, same_query = jnp.arange(len(first)), _equal(own_keys, query_keys)
        answered = jnp.zeros((len(queries), len(first)), bool).at[:, answers].max(same_query)
        offered = distinct & (shares[:, None] | (own[..., None] == columns).any(axis=1))
        is_answer = own[:, :1] == columns
        competes = is_answer | (offered & ~answered & ~_equal(own_keys, document_keys))

        cosines = jnp.dot(queries, documents.T, precision="highest")
        scores = constrain(cosines / jnp.where(real, temperature, 1)[:, None], "batch", None)
        right = jnp.where(is_answer, scores, 0).sum(axis=1)
        losses = jax.nn.logsumexp(scores, axis=1, where=competes) - right
        beaten = (competes & ~is_answer & (scores >= right[:, None])).any(axis=1)
        return {
            "contrastive": jnp.where(real, losses, 0).sum(),
            "accuracy": (real & ~beaten).sum(dtype=jnp.float32),
        }

    settings = (batches[name] for name in ("temperature", "in_batch_negatives", "real"))
    parts = jax.lax.map(part, (vectors[:, :, 0], keys[:, :, 0], listed, *settings))
    return jax.tree.map(jnp.sum, parts)


def _text_keys(batch: Batch) -> jax.Array:
    """64 bits [E, K, 2] that tell texts apart by their tokens."""
    ids = batch["input_ids"].astype(jnp.uint32)[..., None]
    index = jnp.arange(ids.shape[1])
    begins = jnp.diff(batch["segment_ids"], prepend=-1) != 0
    positions = index - jax.lax.cummax(jnp.where(begins, index, 0), axis=1)
    words = _mixed(_mixed(ids + jnp.uint32(_SEEDS)) + positions.astype(jnp.uint32)[..., None])
    totals = jnp.pad(jnp.cumsum(words, axis=1), ((0, 0), (1, 0), (0, 0)))
    return taken(totals, batch["starts"] + batch["lengths"]) - taken(totals, batch["starts"])


def _mixed(word: jax.Array) -> jax.Array:
    """MurmurHash3's last step: each bit of the word changes half of the result's."""
    word = (word ^ word >> 16) * jnp.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * jnp.uint32(0xC2B2AE35)
    return word ^ word >> 16


def _first_occurrences(keys: jax.Array) -> jax.Array:
    """For each key, the index of the first that equals it."""
    index = jnp.arange(len(keys))
    high, low, order = jax.lax.sort((*keys.T, index), num_keys=3)
    is_new = (high != jnp.roll(high, 1)) | (low != jnp.roll(low, 1))
    return index.at[order].set(order[jax.lax.cummax(jnp.where(is_new, index, 0))])


def _equal(first: jax.Array, second: jax.Array) -> jax.Array:
    return (first[:, None, 0] == second[:, 0]) & (first[:, None, 1] == second[:, 1])
