"""Estimates the train step's peak memory on one device, without a compiler."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from flaxmodels.layers.stack import find_pattern
from flaxmodels.models import Model, param_shapes
from flaxmodels.train.objectives.vocabulary_loss import chunking
from flaxmodels.train.step import TrainStep

_SPLIT_BY_TENSOR = {"intermediate_size", "num_attention_heads", "num_key_value_heads"}


def memory_per_device(step: TrainStep) -> dict[str, int]:
    """Bytes by what they hold. Only the state's are exact."""
    state, teacher = step.abstract_state, getattr(step.objective, "teacher", None)
    parts = {
        "state": _shard_bytes(state),
        "gradients": _shard_bytes(state.params) * (1 + (step.config.accumulation > 1)),
        "activations": _activation_bytes(step),
        "vocabulary": _vocabulary_bytes(step, 2 if teacher else 1),
    }
    return parts | ({"teacher": _teacher_bytes(step, teacher.model)} if teacher else {})


def _vocabulary_bytes(step: TrainStep, models: int) -> int:
    """A gathered table, each head's gradient for it, and a chunk of logits with its gradient."""
    model = step.objective.model
    config, width = model.config, jnp.dtype(model.dtype).itemsize
    targets = [x.shape[-1] for name, x in step.abstract_batch.items() if name.startswith("labels")]
    chunk = max(chunking(count, config.vocab_size, models)[1] for count in targets)
    per_entry = config.hidden_size * (width + 4 * len(targets)) + chunk * (4 * models + width)
    return per_entry * config.vocab_size // step.mesh.shape["tensor"]


def _teacher_bytes(step: TrainStep, teacher: Model) -> int:
    """Its gathered table and group of layers, and one MLP's activations. Its weights are state."""
    config = teacher.config
    stacked = jax.tree.leaves(param_shapes(teacher)["model"].get("layers"))
    group = find_pattern(config.layer_types).period * sum(x.size // x.shape[0] for x in stacked)
    mlp = 3 * step.layout.rows * step.config.data.length * config.intermediate_size
    values = config.vocab_size * config.hidden_size + group + mlp
    return values * jnp.dtype(teacher.dtype).itemsize // step.mesh.shape["tensor"]


def _activation_bytes(step: TrainStep) -> int:
    """What the layers keep for the backward pass, and what one layer needs during it."""
    model, tensor = step.objective.model, step.mesh.shape["tensor"]
    sizes = model.config.to_dict()
    shares = {
        name: size // tensor
        for name, size in sizes.items()
        if name in _SPLIT_BY_TENSOR and size % tensor == 0
    }
    model = model.clone(config=model.config.replace(**shares))
    kept = _kept_bytes(step, model)
    whole = _kept_bytes(step, model.clone(remat=None)) if model.remat else kept
    # A layer's gradients are as large as its activations, which remat also has to make again.
    return kept + (2 if model.remat else 1) * whole // model.config.num_hidden_layers


def _kept_bytes(step: TrainStep, model: Model) -> int:
    """Found by tracing. The difference between two batch sizes leaves the weights out."""

    def residuals(params: Any, ids: jax.Array) -> Any:
        def encode(params: Any) -> Any:
            return model.apply({"params": params}, ids, segment_ids=ids, method="encode")

        return jax.vjp(encode, params)[1]

    def total(rows: int) -> int:
        ids = jax.ShapeDtypeStruct((rows, step.config.data.length), jnp.int32)
        with jax.sharding.use_abstract_mesh(step.mesh.abstract_mesh):
            kept = jax.eval_shape(residuals, shapes, ids)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))

    shapes, shards = param_shapes(model), step.layout.shards
    return step.layout.rows * (total(2 * shards) - total(shards)) // shards


def _shard_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
