"""Losses over the vocabulary, against labels or a teacher, a chunk of tokens at a time.

The logits are those of the model's own `predict`. A summed loss takes its gradients in the same
pass, while a chunk's logits are at hand, so the logits are neither kept nor computed twice.

Axes: G groups, one for each device's share of the batch (`by_shard` makes them); T targets in a
group; D hidden; V vocabulary.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct, traverse_util
from jax.typing import DTypeLike

from flaxmodels.errors import UserError
from flaxmodels.models import Model
from flaxmodels.models.losses import IGNORED
from flaxmodels.ops.device import target_device
from flaxmodels.sharding import constrain
from flaxmodels.train.chips import CHIPS, known_chip
from flaxmodels.train.frozen import Params
from flaxmodels.train.objectives import sown, tables

# 512 MiB of float32 on a device. Smaller chunks spend their time adding up the table's gradient.
CHUNK_LOGITS = 1 << 27
# An accelerator's chunks grow beyond that where they must, up to this share of its memory.
_CHUNK_MEMORY_SHARE = 1 / 6

Weights = dict[tuple[str, ...], jax.Array]


@struct.dataclass
class Prediction:
    """Logits [G, T, V] that are not computed yet.

    Attributes:
        hidden: the final hidden states [G, T, D].
        params: the weights that `model.predict` reads.
        model: a masked or causal language model.
    """

    hidden: jax.Array
    params: Params
    model: Model = struct.field(pytree_node=False)


@struct.dataclass
class TeacherTargets:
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


def predict(model: Model, params: Params, hidden: jax.Array) -> Prediction:
    """Returns what `model` will predict from `hidden` [G, T, D], given all of its `params`."""
    # Each chunk takes a gradient for every weight that it is given, so the layers stay out.
    head = {name: subtree for name, subtree in params.items() if name != "model"}
    if model.config.tie_word_embeddings:
        head["model"] = {"embed_tokens": params["model"]["embed_tokens"]}
    return Prediction(hidden, head, model)


def by_shard(x: jax.Array) -> jax.Array:
    """Reshapes `x` [rows, time, ...] to [G, T, ...]. More groups would hold more tables."""
    return x.reshape(tables.batch_groups(), -1, *x.shape[2:])


def cross_entropy_sum(prediction: Prediction, labels: jax.Array) -> jax.Array:
    """Returns the loss of `prediction`, summed over the `labels` [G, T] that are not IGNORED."""
    return loss_sums(prediction, labels, None).total


@jax.custom_vjp
def loss_sums(prediction: Prediction, labels: jax.Array, teacher: TeacherTargets | None) -> Losses:
    """Sums the losses of `prediction` against any `teacher`, and the `labels` [G, T] that count."""
    return jax.tree.map(jnp.sum, _losses(prediction, labels, teacher))


def _sums_and_gradients(
    prediction: Prediction, labels: jax.Array, teacher: TeacherTargets | None
) -> tuple[Losses, Prediction]:
    losses, gradients = _losses_and_gradients(prediction, labels, teacher, jnp.ones(labels.shape))
    return jax.tree.map(jnp.sum, losses), gradients


def _scaled(gradients: Prediction, d_sums: Losses) -> tuple[Prediction, None, None]:
    return jax.tree.map(lambda x: (x * d_sums.total).astype(x.dtype), gradients), None, None


loss_sums.defvjp(_sums_and_gradients, _scaled)


@jax.custom_vjp
def label_log_probs(prediction: Prediction, labels: jax.Array) -> jax.Array:
    """Returns the log-probability of `labels` [G, T] under `prediction`, or 0 where IGNORED.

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


class _Head:
    """Calls a prediction's `model.predict` on one chunk, with its tables gathered beforehand.

    Attributes:
        weights: by path, what to differentiate `logits` for. A table's entry is zeros [G, V, D].
    """

    def __init__(self, prediction: Prediction) -> None:
        self._model, groups = prediction.model, len(prediction.hidden)
        self.weights, self._tables = traverse_util.flatten_dict(prediction.params), {}
        for path, leaf in self.weights.items():
            if path[-1] == "embedding":
                table = tables.values(leaf).astype(self._model.dtype)
                self._tables[path] = constrain(table, "vocab", None)
                self.weights[path] = jnp.zeros((groups, *table.shape))

    def logits(self, weights: Weights, hidden: jax.Array) -> tuple[jax.Array, Any]:
        """Returns the logits of `hidden`, and any losses that the head has sown."""
        wrapped = {path: tables.OutputTable(x, weights[path]) for path, x in self._tables.items()}
        variables = {"params": traverse_util.unflatten_dict(weights | wrapped)}
        return self._model.apply(variables, hidden, method="predict", mutable=sown.COLLECTION)

    def placed(self, gradients: Weights) -> Weights:
        """Keeps each group's sum for a table on its own devices, which add theirs up only once."""
        return gradients | {path: tables.by_group(gradients[path]) for path in self._tables}

    def gradient(self, params: Params, totals: Weights) -> Params:
        """Returns `totals`, the summed gradients of `weights`, as a gradient of `params`."""

        def of(path: tuple, leaf: Any) -> Any:
            if path in self._tables:
                return tables.gradient(leaf, totals[path])
            return totals[path].astype(leaf.dtype)

        return dict(traverse_util.path_aware_map(of, params))


class _Chunks:
    """Cuts one call's targets into chunks, and scores one."""

    def __init__(
        self, prediction: Prediction, labels: jax.Array, teacher: TeacherTargets | None
    ) -> None:
        model, self._teacher = prediction.model, teacher
        self._groups, self._targets = labels.shape
        self._count, self._size = chunking(
            self._targets, model.config.vocab_size, model.dtype, 2 if teacher else 1
        )
        self.head = _Head(prediction)
        self._teachers_head = _Head(teacher.prediction) if teacher else None
        taught = self.split(teacher.prediction.hidden) if teacher else None
        self.inputs = self.split(prediction.hidden), taught, self.split(labels, IGNORED)

    def split(self, x: jax.Array, fill: int | None = None) -> jax.Array:
        padding = [(0, 0), (0, self._count * self._size - self._targets), (0, 0)][: x.ndim]
        # Spare states repeat a real one, since a head need not be finite at zero.
        x = (
            jnp.pad(x, padding, "edge")
            if fill is None
            else jnp.pad(x, padding, constant_values=fill)
        )
        return x.reshape(self._groups, self._count, self._size, *x.shape[2:]).swapaxes(0, 1)

    def join(self, x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, : self._targets]

    def score(
        self, logits: jax.Array, teachers_hidden: jax.Array, labels: jax.Array
    ) -> tuple[Losses, jax.Array]:
        """Returns each target's losses, and the gradient of its total for the `logits`."""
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
        if self._teacher and (head := self._teachers_head):
            temperature, share = self._teacher.temperature, self._teacher.share
            own = log_probs if temperature == 1 else jax.nn.log_softmax(logits / temperature)
            wanted = jax.nn.log_softmax(head.logits(head.weights, teachers_hidden)[0] / temperature)
            divergence = temperature**2 * (jnp.exp(wanted) * (wanted - own)).sum(axis=-1)
            total = _blend(cross_entropy, divergence, share)
            d_logits = _blend(d_logits, temperature * (jnp.exp(own) - jnp.exp(wanted)), share)
        counted = labels != IGNORED
        losses = Losses(*(jnp.where(counted, x, 0) for x in (total, cross_entropy, divergence)))
        return losses, jnp.where(counted[..., None], d_logits, 0)


def _losses(prediction: Prediction, labels: jax.Array, teacher: TeacherTargets | None) -> Losses:
    chunks = _Chunks(prediction, labels, teacher)

    def step(chunk: tuple[jax.Array, ...]) -> Losses:
        hidden, *targets = chunk
        return chunks.score(chunks.head.logits(chunks.head.weights, hidden)[0], *targets)[0]

    losses = jax.lax.map(step, chunks.inputs)
    return jax.tree.map(chunks.join, losses)


def _losses_and_gradients(
    prediction: Prediction, labels: jax.Array, teacher: TeacherTargets | None, weights: jax.Array
) -> tuple[Losses, Prediction]:
    """Each target's losses, and the gradient of the totals' sum under `weights` [G, T]."""
    chunks = _Chunks(prediction, labels, teacher)
    head = chunks.head

    def step(totals: Weights, chunk: tuple) -> tuple[Weights, Any]:
        hidden, *targets, weights = chunk
        logits, backward, sown_losses = jax.vjp(head.logits, head.weights, hidden, has_aux=True)
        if sown_losses:
            raise UserError(
                "A vocabulary head cannot sow a loss, since it runs on one chunk of tokens at a "
                "time. Sow it in the transformer, or add a term to the objective."
            )
        losses, d_logits = chunks.score(logits, *targets)
        gradients, d_hidden = backward(d_logits * weights[..., None])
        totals = head.placed(jax.tree.map(jnp.add, totals, gradients))
        return totals, (losses, constrain(d_hidden, "batch", None, None))

    zeros = head.placed(jax.tree.map(lambda x: jnp.zeros(x.shape), head.weights))
    totals, per_target = jax.lax.scan(step, zeros, (*chunks.inputs, chunks.split(weights, 0)))
    losses, d_hidden = jax.tree.map(chunks.join, per_target)
    return losses, Prediction(d_hidden, head.gradient(prediction.params, totals), prediction.model)


def _vocabulary_shards() -> int:
    return jax.sharding.get_abstract_mesh().shape.get("tensor", 1)


def _blend(own: jax.Array, taught: jax.Array, share: float) -> jax.Array:
    return taught if share == 1 else (1 - share) * own + share * taught
