"""What the loop asks of an objective."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flaxmodels.models import Model
from flaxmodels.sharding import constrain, path_names
from flaxmodels.train.data.rows import Row

Params = dict[str, Any]
Batch = dict[str, Any]
Terms = dict[str, jax.Array]

# The key of trained weights that are no part of the exported model, such as a second head.
AUXILIARY = "auxiliary"


@dataclasses.dataclass(frozen=True)
class SpecialTokens:
    """What batches need of the tokenizer. The defaults serve where no text is read."""

    bos_id: int = 0
    mask_id: int = 1
    ids: tuple[int, ...] = (0, 1)


class Objective(abc.ABC):
    """Builds batches on the host, and scores them on the devices.

    The loss is the sum over named terms of `coefficient * sum / weight`. A weight is known from the
    batch alone, so that each part of a batch can be divided by the weight of the whole.
    """

    model: Model
    coefficients: dict[str, float]

    @abc.abstractmethod
    def init(self, key: jax.Array, loaded: Params | None) -> Params:
        """All trained weights, from the model's `loaded` ones if there are any."""

    def frozen(self) -> Params:
        """Weights that the loss reads and no update changes. Checkpoints leave them out."""
        return {}

    @abc.abstractmethod
    def example(self, row: Row, index: int, rng: np.random.Generator) -> Any:
        """Prepares row `index` of the global stream."""

    @abc.abstractmethod
    def collate(self, examples: Sequence[Any]) -> Batch:
        """Arrays for one device's consecutive examples. Devices' are joined on the first axis."""

    @abc.abstractmethod
    def weights(self, batch: Batch) -> Terms:
        """What each term's sum is divided by, over all leading axes of `batch`."""

    @abc.abstractmethod
    def sums(self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None) -> Terms:
        """Each term's summed loss. Without a `key` there is no dropout."""

    @abc.abstractmethod
    def flops_per_token(self, length: int) -> float:
        """The model FLOPs of the forward and backward passes."""

    def total(self, sums: Any, weights: Any) -> Any:
        """The loss. A term with no targets adds nothing."""
        return sum(
            share * sums[name] / (weights[name] + (weights[name] == 0))
            for name, share in self.coefficients.items()
        )

    def gradients(
        self, params: Params, frozen: Params, batches: Batch, keys: jax.Array
    ) -> tuple[Params, Terms]:
        """The loss's gradient and the terms' sums, over micro-batches on the first axis."""
        weights = self.weights(batches)

        def loss(params: Params, batch: Batch, key: jax.Array) -> tuple[jax.Array, Terms]:
            sums = self.sums(params, frozen, batch, key)
            return self.total(sums, weights), sums

        def part(inputs: tuple[Batch, jax.Array]) -> tuple[Params, Terms]:
            return jax.grad(loss, has_aux=True)(params, *inputs)

        if len(keys) == 1:
            return part(jax.tree.map(lambda x: x[0], (batches, keys)))
        zeros = jax.tree.map(jnp.zeros_like, params), dict.fromkeys(weights, jnp.zeros(()))
        return jax.lax.scan(
            lambda total, inputs: (jax.tree.map(jnp.add, total, part(inputs)), None),
            zeros,
            (batches, keys),
        )[0]


def exported(params: Params) -> Params:
    """The model's own parameter tree."""
    return {name: subtree for name, subtree in params.items() if name != AUXILIARY}


def for_compute(params: Params, dtype: DTypeLike) -> Params:
    """Master weights as the model should get them."""

    def prepared(path: Any, weight: jax.Array) -> jax.Array:
        names = path_names(path)
        if names[-2:] == ("embed_tokens", "embedding"):
            # Otherwise the compiler gathers the whole batch on each device, and not the table.
            return constrain(weight, "vocab", None)
        # Rounding before the layers, and not in each, halves what devices gather and stack.
        return weight.astype(dtype) if names[-1] == "kernel" else weight

    return jax.tree.map_with_path(prepared, params)
