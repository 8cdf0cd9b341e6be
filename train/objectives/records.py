"""Objectives that learn from records, and the ways to read their packed batches."""

import abc
import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.configs.run import RunConfig
from flaxmodels.models import Model, param_shapes
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.data.examples import Example
from flaxmodels.train.flops import transformer_flops
from flaxmodels.train.objectives.base import Batch, Objective, Params, SpecialTokens, Terms

__all__ = ["Example", "RecordObjective", "pool", "sum_by_text", "taken", "unpack"]


class RecordObjective(Objective):
    """Turns records into `Example`s, and scores the batches that `examples.collate` describes.

    Attributes:
        read: one of `flaxmodels.readers`.
        reported: terms that are logged, and are no part of the loss.
        size_exponent: if set, each entry of a list in `data.train` is a source of its own, drawn
            in proportion to this power of its size.
        notices: how many examples met each fate that the user should hear of.
    """

    read: ClassVar[Callable[..., Iterable[Any]]]
    reported: ClassVar[tuple[str, ...]] = ()
    size_exponent: ClassVar[float | None] = None
    best: str | None = "loss"

    def __init__(self, config: RunConfig, model: Model, files: Mapping[str, bytes]) -> None:
        self.config, self.model, self.files = config, model, files
        self.settings = config.objective
        self.notices = collections.Counter[str]()

    @classmethod
    def build(
        cls, config: RunConfig, model: Model, special: SpecialTokens, files: Mapping[str, bytes]
    ) -> Self:
        return cls(config, model, files)

    def for_source(self, patterns: Sequence[str]) -> Self:
        """Returns the objective that makes the examples of the source that `patterns` name."""
        return self

    @abc.abstractmethod
    def examples(self, records: Sequence[Any], tokenizer: Tokenizer) -> Iterable[Example]:
        """Yields any number of examples for each of `records`, encoded by `tokenizer`.

        No text may have more than `data.length` tokens.
        """

    @abc.abstractmethod
    def scores(
        self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None
    ) -> tuple[Terms, Batch]:
        """Returns each term's sum, as `sums` does, and arrays [examples, ...] for `metrics`."""

    def weights(self, batch: Batch) -> Terms:
        """Counts the real examples of `batch`, so that by default each term is their mean."""
        return dict.fromkeys((*self.coefficients, *self.reported), batch["real"].sum())

    def sums(self, params: Params, frozen: Params, batch: Batch, key: jax.Array | None) -> Terms:
        return self.scores(params, frozen, batch, key)[0]

    def metrics(
        self, examples: Sequence[Example], predictions: Mapping[str, np.ndarray]
    ) -> dict[str, float]:
        """Returns the task's measures of `predictions` for held-out `examples`, in file order."""
        return {}

    def counts(self, batch: Batch) -> Terms:
        tokens = batch["lengths"].astype(jnp.float32)
        return {"tokens": tokens.sum(), "examples": batch["real"].sum()}

    def flops_per_token(self, length: int) -> float:
        shapes = param_shapes(self.model)
        return transformer_flops(self.model.config, shapes.get("model", shapes), length)


def sum_by_text(values: jax.Array, batch: Batch) -> jax.Array:
    """Sums `values` [rows, time, ...] over each text of `batch`: float32 [examples, texts, ...]."""
    places = batch["lengths"].size // len(values)
    members = batch["segment_ids"][:, None] == jnp.arange(1, places + 1)[:, None]
    # A matmul sums in a fixed order, which a scatter on a GPU does not.
    operands = members.astype(jnp.float32), values.astype(jnp.float32)
    sums = jnp.einsum("rpt,rt...->rp...", *operands, precision="highest")
    return sums.reshape(*batch["lengths"].shape, *values.shape[2:])


def pool(hidden: jax.Array, batch: Batch, mode: str) -> jax.Array:
    """Pools `hidden` for each text of `batch`, into float32 [examples, texts, width].

    `mode` is "cls", "last" or "mean".
    """
    lengths = jnp.maximum(batch["lengths"], 1)
    if mode == "mean":
        return sum_by_text(hidden, batch) / lengths[..., None]
    offsets = {"cls": 0, "last": lengths - 1}[mode]
    return taken(hidden, batch["starts"] + offsets).astype(jnp.float32)


def unpack(values: jax.Array, batch: Batch, length: int, fill: float) -> jax.Array:
    """Returns `values` [rows, time, ...] by the texts of `batch`: [examples, texts, length, ...].

    Each text is padded to `length` with `fill`.
    """
    offsets = jnp.arange(length)
    picked = taken(values, batch["starts"][..., None] + offsets)
    inside = offsets < batch["lengths"][..., None]
    return jnp.where(jnp.expand_dims(inside, range(3, picked.ndim)), picked, fill)


def taken(values: jax.Array, positions: jax.Array) -> jax.Array:
    """Picks `values` [rows, time, ...] at `positions` [examples, ...] in each example's row."""
    by_row = positions.reshape(len(values), -1)
    picked = jax.vmap(lambda row, at: row.at[at].get(mode="clip"))(values, by_row)
    return picked.reshape(*positions.shape, *values.shape[2:])
