"""Losses over the vocabulary, against labels or a teacher, a chunk of tokens at a time.

A summed loss takes its gradients in the same pass, while a chunk's logits are at hand, so the
logits are neither kept nor computed twice. Axes: G groups, one for each device's share of the
batch (`by_shard` makes them); T targets in a group; D hidden; V vocabulary.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from flaxmodels.layers.linear import contract
from flaxmodels.models import Model
from flaxmodels.models.losses import IGNORED
from flaxmodels.ops.device import target_device
from flaxmodels.sharding import constrain
from flaxmodels.train.chips import CHIPS, known_chip
from flaxmodels.train.objectives import tables
from flaxmodels.train.objectives.tables import by_group

# 512 MiB of float32 on a device. Smaller chunks spend their time adding up the table's gradient.
CHUNK_LOGITS = 1 << 27
# An accelerator's chunks grow beyond that where they must, up to this share of its memory.
_CHUNK_MEMORY_SHARE = 1 / 6


@struct.dataclass
class Prediction:
    """Logits [G, T, V] that are not computed yet.

    Attributes:
        hidden: [G, T, D], as the last projection reads it.
        decoder: an `embedding` [V, D], and perhaps a `bias` [V].
        dtype: what the matmuls compute in.
        soft_cap: bounds the logits by `soft_cap * tanh(logits / soft_cap)`.
    """

    hidden: jax.Array
    decoder: dict[str, Any]
    dtype: DTypeLike = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)


@struct.dataclass
class Lesson:
    """A teacher's prediction, and the share of the loss that it takes from the labels."""

    prediction: Prediction
    temperature: float = struct.field(pytree_node=False, default=1.0)
    share: float = struct.field(pytree_node=False, default=1.0)


class Losses(NamedTuple):
    """`total` is (1 - share) × `cross_entropy` + share × `divergence`, and alone has a gradient.

    `divergence` is temperature² × KL(teacher ‖ student), whose gradient keeps its size at any
    temperature.
    """

    total: jax.Array
    cross_entropy: jax.Array
    divergence: jax.Array


def predict(model: Model, params: Mapping[str, Any], hidden: jax.Array) -> Prediction:
    """What a masked or causal language model makes of final hidden states [G, T, D]."""
    states: Any = model.apply({"params": params}, hidden, method="transform")
    decoder = {**params["model"]["embed_tokens"], **params.get("decoder", {})}
    return Prediction(states, decoder, model.dtype, model.config.final_logit_softcapping)


def by_shard(x: jax.Array) -> jax.Array:
    """[rows, time, ...] as [G, T, ...]. Each further group would hold a gradient of the table."""
    return x.reshape(tables.batch_groups(), -1, *x.shape[2:])


def cross_entropy_sum(prediction: Prediction, labels: jax.Array) -> jax.Array:
    """The loss, summed over the `labels` [G, T] that are not IGNORED."""
    return loss_sums(prediction, labels, None).total


@jax.custom_vjp
def loss_sums(prediction: Prediction, labels: jax.Array, lesson: Lesson | None) -> Losses:
    """The losses, summed over the `labels` [G, T] that are not IGNORED."""
    return jax.tree.map(jnp.sum, _losses(prediction, labels, lesson))


def _sums_and_gradients(
    prediction: Prediction, labels: jax.Array, lesson: Lesson | None
) -> tuple[Losses, Prediction]:
    losses, gradients = _losses_and_gradients(prediction, labels, lesson, jnp.ones(labels.shape))
    return jax.tree.map(jnp.sum, losses), gradients


def _scaled(gradients: Prediction, d_sums: Losses) -> tuple[Prediction, None, None]:
    return jax.tree.map(lambda x: (x * d_sums.total).astype(x.dtype), gradients), None, None


loss_sums.defvjp(_sums_and_gradients, _scaled)


@jax.custom_vjp
def label_log_probs(prediction: Prediction, labels: jax.Array) -> jax.Array:
    """Each label's log-probability [G, T], or 0 where it is IGNORED.

    What each counts for is known only in the backward pass, which computes the logits again.
    """
    return -_losses(prediction, labels, None).total


def _weighted(inputs: tuple[Prediction, jax.Array], weights: jax.Array) -> tuple[Prediction, None]:
    return _losses_and_gradients(*inputs, None, -weights)[1], None


label_log_probs.defvjp(lambda *inputs: (label_log_probs(*inputs), inputs), _weighted)


def chunking(targets: int, vocab_size: int, dtype: DTypeLike, models: int = 1) -> tuple[int, int]:
    """Returns into how many chunks a group's targets go, and how many each holds."""
    chunks = -(-targets // max(CHUNK_LOGITS // (models * vocab_size), 1))
    device = target_device()
    if device.platform != "cpu":
        # An accelerator that we do not know is taken for our smallest.
        chip = known_chip(device.device_kind) or CHIPS["v5e"]
        # A chunk reads and writes the table's gradient: 8 bytes an entry, for 2 FLOPs a target.
        least = math.ceil(4 * chip.flops / chip.bandwidth)
        target_bytes = vocab_size * logit_bytes(dtype, models) / _vocabulary_shards()
        most = max(int(_CHUNK_MEMORY_SHARE * chip.memory_bytes / target_bytes), 1)
        chunks = min(chunks, max(targets // least, -(-targets // most)))
    return chunks, -(-targets // (8 * chunks)) * 8


def logit_bytes(dtype: DTypeLike, models: int) -> int:
    """Returns what a chunk holds for one logit: each model's in float32, and its gradient."""
    return 4 * models + jnp.dtype(dtype).itemsize


class _Chunks:
    """Cuts one call's targets into chunks, and scores one."""

    def __init__(self, prediction: Prediction, labels: jax.Array, lesson: Lesson | None) -> None:
        models = [prediction, *([lesson.prediction] if lesson else [])]
        self._groups, self._targets = labels.shape
        vocab_size = prediction.decoder["embedding"].shape[0]
        self._count, self._size = chunking(self._targets, vocab_size, prediction.dtype, len(models))
        self._models, self._lesson = [_with_gathered_table(each) for each in models], lesson
        self.table = self._models[0].decoder["embedding"]
        hidden = [self.split(each.hidden.astype(each.dtype)) for each in models]
        self.inputs = hidden, self.split(labels, IGNORED)

    def split(self, x: jax.Array, fill: int = 0) -> jax.Array:
        padding = [(0, 0), (0, self._count * self._size - self._targets), (0, 0)][: x.ndim]
        x = jnp.pad(x, padding, constant_values=fill)
        return x.reshape(self._groups, self._count, self._size, *x.shape[2:]).swapaxes(0, 1)

    def join(self, x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, : self._targets]

    def score(self, hidden: list[jax.Array], labels: jax.Array) -> tuple[Losses, jax.Array]:
        """Each target's losses, and the gradient of its total for the uncapped logits."""
        logits, *taught = map(_logits, self._models, hidden)
        largest = logits.max(axis=-1)
        shifted = logits - largest[..., None]
        log_sum = jnp.log(jnp.exp(shifted).sum(axis=-1))
        log_probs = shifted - log_sum[..., None]
        is_label = labels[..., None] == jnp.arange(logits.shape[-1])
        if _vocabulary_shards() == 1:
            picked = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")[..., 0]
        else:
            # This reads every logit, but needs no other device's part of the vocabulary.
            picked = jnp.where(is_label, logits, 0).sum(axis=-1)
        total = cross_entropy = log_sum - (picked - largest)
        divergence = jnp.zeros_like(total)
        d_logits = jnp.exp(log_probs) - is_label
        if self._lesson:
            temperature, share = self._lesson.temperature, self._lesson.share
            own = log_probs if temperature == 1 else jax.nn.log_softmax(logits / temperature)
            wanted = jax.nn.log_softmax(taught[0] / temperature)
            divergence = temperature**2 * (jnp.exp(wanted) * (wanted - own)).sum(axis=-1)
            total = _blend(cross_entropy, divergence, share)
            d_logits = _blend(d_logits, temperature * (jnp.exp(own) - jnp.exp(wanted)), share)
        if soft_cap := self._models[0].soft_cap:
            d_logits *= 1 - jnp.square(logits / soft_cap)
        counted = labels != IGNORED
        losses = Losses(*(jnp.where(counted, x, 0) for x in (total, cross_entropy, divergence)))
        return losses, jnp.where(counted[..., None], d_logits, 0)


def _losses(prediction: Prediction, labels: jax.Array, lesson: Lesson | None) -> Losses:
    chunks = _Chunks(prediction, labels, lesson)
    losses = jax.lax.map(lambda inputs: chunks.score(*inputs)[0], chunks.inputs)
    return jax.tree.map(chunks.join, losses)


def _losses_and_gradients(
    prediction: Prediction, labels: jax.Array, lesson: Lesson | None, weights: jax.Array
) -> tuple[Losses, Prediction]:
    """Each target's losses, and the gradient of the totals' sum under `weights` [G, T]."""
    chunks = _Chunks(prediction, labels, lesson)
    dtype, decoder = prediction.dtype, prediction.decoder
    outer = functools.partial(contract, axes=(0, 0), dtype=dtype, output_dtype=jnp.float32)

    def step(totals: Any, chunk: Any) -> tuple[Any, Any]:
        hidden, labels, weights = chunk
        losses, d_logits = chunks.score(hidden, labels)
        d_logits *= weights[..., None]
        d_hidden = contract(d_logits, chunks.table, 1, dtype, prediction.hidden.dtype)
        parts = {"embedding": jax.vmap(outer)(d_logits, hidden[0]), "bias": d_logits.sum(axis=1)}
        # Each group keeps its own sum, so that devices add theirs up once and not every chunk.
        totals = {name: by_group(total + parts[name]) for name, total in totals.items()}
        return totals, (losses, constrain(d_hidden, "batch", None, None))

    zeros = {name: by_group(jnp.zeros((len(labels), *x.shape))) for name, x in decoder.items()}
    totals, per_target = jax.lax.scan(step, zeros, (*chunks.inputs, chunks.split(weights)))
    losses, d_hidden = jax.tree.map(chunks.join, per_target)
    d_decoder = {name: tables.gradient(x, totals[name]) for name, x in decoder.items()}
    return losses, dataclasses.replace(prediction, hidden=d_hidden, decoder=d_decoder)


def _logits(model: Prediction, hidden: jax.Array) -> jax.Array:
    logits = contract(hidden, model.decoder["embedding"], (-1, 1), model.dtype, jnp.float32)
    logits = constrain(logits + model.decoder.get("bias", 0.0), "batch", None, "vocab")
    return model.soft_cap * jnp.tanh(logits / model.soft_cap) if model.soft_cap else logits


def _vocabulary_shards() -> int:
    return jax.sharding.get_abstract_mesh().shape.get("tensor", 1)


def _blend(own: jax.Array, taught: jax.Array, share: float) -> jax.Array:
    return taught if share == 1 else (1 - share) * own + share * taught


def _with_gathered_table(model: Prediction) -> Prediction:
    table = constrain(tables.values(model.decoder["embedding"]).astype(model.dtype), "vocab", None)
    return dataclasses.replace(model, decoder=model.decoder | {"embedding": table})
