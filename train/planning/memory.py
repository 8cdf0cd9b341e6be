"""Estimates the train step's peak memory on one device, without a compiler."""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from flaxmodels.layers.stack import find_pattern
from flaxmodels.models import Model, param_shapes
from flaxmodels.sharding import path_names
from flaxmodels.train.objectives.base import Batch, encoding_method, with_layer_settings
from flaxmodels.train.objectives.vocabulary_loss import chunking, logit_bytes

if TYPE_CHECKING:
    from flaxmodels.train.step import TrainStep

_SPLIT_BY_TENSOR = {"intermediate_size", "num_attention_heads", "num_key_value_heads"}


class MemoryEstimate:
    """The memory that a step needs for batches like `batch`, which by default are of text."""

    def __init__(self, step: "TrainStep", batch: Batch | None = None) -> None:
        self._step, self._given = step, batch
        self._tensor = step.mesh.shape["tensor"]
        self._kept = functools.cache(self._kept_bytes)

    def parts(self, remat: str, unroll: bool) -> dict[str, int]:
        """Returns the bytes by what they hold. Only the state's are exact."""
        step = self._step
        state, teacher = step.abstract_state, getattr(step.objective, "teacher", None)
        with jax.sharding.use_abstract_mesh(step.mesh.abstract_mesh):
            parts = {
                "state": _shard_bytes(state),
                "gradients": _shard_bytes(state.params) * (1 + (step.config.accumulation > 1)),
                "activations": self._activation_bytes(remat),
                "vocabulary": self._vocabulary_bytes(2 if teacher else 1),
            }
        if unroll and remat == "none" and step.mesh.shape["fsdp"] > 1:
            parts["gathered layers"] = self._gathered_bytes()
        return parts | ({"teacher": self._teacher_bytes(teacher.model)} if teacher else {})

    @property
    def _batch(self) -> Batch:
        return self._given or self._step.abstract_batch

    @property
    def _shape(self) -> tuple[int, int]:
        """The rows and the length of one device's micro-batch."""
        _, rows, length = self._batch["input_ids"].shape
        return rows // self._step.layout.shards, length

    def _vocabulary_bytes(self, models: int) -> int:
        """A gathered table, each head's gradient for it, and one chunk of logits."""
        step, model = self._step, self._step.objective.model
        config, width = model.config, jnp.dtype(model.dtype).itemsize
        # In a micro-batch, the labels of each loss over the vocabulary are split among the devices.
        labels = [x for name, x in self._batch.items() if name.partition("/")[0] == "labels"]
        labels = labels if step.objective.head in ("masked-lm", "causal-lm") else []
        targets = [math.prod(x.shape[1:]) // step.layout.shards for x in labels]
        chunks = [chunking(count, config.vocab_size, model.dtype, models)[1] for count in targets]
        gradients = 0 if step.lora else max(len(targets), 1)
        per_entry = config.hidden_size * (width + 4 * gradients)
        per_entry += max(chunks, default=0) * logit_bytes(model.dtype, models)
        sums = table_gradient_bytes(step) if step.sums_tables_locally else 0
        return per_entry * config.vocab_size // self._tensor + sums

    def _teacher_bytes(self, teacher: Model) -> int:
        """Its gathered table and group of layers, and an MLP's activations. The rest is state."""
        config = teacher.config
        stacked = jax.tree.leaves(param_shapes(teacher)["model"].get("layers"))
        group = find_pattern(config.layer_types).period * sum(x.size // x.shape[0] for x in stacked)
        mlp = 3 * math.prod(self._shape) * config.intermediate_size
        values = config.vocab_size * config.hidden_size + group + mlp
        return values * jnp.dtype(teacher.dtype).itemsize // self._tensor

    def _gathered_bytes(self) -> int:
        """With no loop and no remat, all layers' gathered weights and gradients exist at once."""
        model = self._step.objective.model
        shapes = param_shapes(model)
        stacked = jax.tree.leaves(shapes.get("model", shapes).get("layers"))
        return 2 * sum(x.size for x in stacked) * jnp.dtype(model.dtype).itemsize // self._tensor

    def _activation_bytes(self, remat: str) -> int:
        """What the layers keep for the backward pass, and what one layer needs during it."""
        layers = self._step.objective.model.config.num_hidden_layers
        # A layer's gradients are as large as its activations, which remat also has to make again.
        return self._kept(remat) + (1 if remat == "none" else 2) * self._kept("none") // layers

    def _kept_bytes(self, remat: str) -> int:
        """Found by tracing. The difference between two batch sizes leaves the weights out."""
        model = with_layer_settings(self._step.objective.model, remat, unroll=False)
        shares = {
            name: size // self._tensor
            for name, size in model.config.to_dict().items()
            if name in _SPLIT_BY_TENSOR and size % self._tensor == 0
        }
        model = model.clone(config=model.config.replace(**shares))
        shapes, shards, (rows, length) = param_shapes(model), self._step.layout.shards, self._shape

        def residuals(params: Any, ids: jax.Array) -> Any:
            def encode(params: Any) -> Any:
                method = encoding_method(model)
                return model.apply({"params": params}, ids, segment_ids=ids, method=method)

            return jax.vjp(encode, params)[1]

        def total(rows: int) -> int:
            ids = jax.ShapeDtypeStruct((rows, length), jnp.int32)
            kept = jax.eval_shape(residuals, shapes, ids)
            return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))

        return rows * (total(2 * shards) - total(shards)) // shards


def memory_per_device(step: "TrainStep") -> dict[str, int]:
    """Returns the bytes that a step needs, by what they hold, with its own remat and unroll."""
    return step.memory.parts(step.config.remat, bool(step.config.unroll))


def table_gradient_bytes(step: "TrainStep") -> int:
    """Returns the size of one device's own gradients for all the trained tables."""
    leaves = jax.tree.leaves_with_path(step.abstract_state.params)
    sizes = [x.size * x.dtype.itemsize for path, x in leaves if path_names(path)[-1] == "embedding"]
    return sum(sizes) // step.mesh.shape["tensor"]


def _shard_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
