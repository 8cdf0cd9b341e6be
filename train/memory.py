"""Estimates the train step's peak memory on one device, without a compiler."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from flaxmodels.models import Model, param_shapes
from flaxmodels.train.objectives.vocabulary_loss import chunking
from flaxmodels.train.step import TrainStep


def memory_per_device(step: TrainStep) -> dict[str, int]:
    """Bytes by what they hold. Only the state's are exact."""
    state, model = step.abstract_state, step.objective.model
    config, tensor = model.config, step.mesh.shape["tensor"]
    width = jnp.dtype(model.dtype).itemsize
    weights = _shard_bytes(state.params)
    table = config.vocab_size * config.hidden_size // tensor
    labels = [x for name, x in step.abstract_batch.items() if name.startswith("labels")]
    chunk = max(chunking(x.shape[-1], config.vocab_size)[1] for x in labels)
    return {
        "state": _shard_bytes(state),
        "gradients": weights * (1 + (step.config.accumulation > 1)),
        "activations": _activation_bytes(step),
        "vocabulary": table * (width + 4 * len(labels))
        + chunk * config.vocab_size // tensor * (4 + width),
    }


def _activation_bytes(step: TrainStep) -> int:
    """What the layers keep for the backward pass, found by tracing one device's share of them."""
    model, tensor = step.objective.model, step.mesh.shape["tensor"]
    split = {"intermediate_size", "num_attention_heads", "num_key_value_heads"}
    sizes = {name: getattr(model.config, name) for name in split & set(model.config.to_dict())}
    shares = {name: size // tensor for name, size in sizes.items() if size % tensor == 0}
    model, length = model.clone(config=model.config.replace(**shares)), step.config.data.length
    shards = step.layout.shards
    with jax.sharding.use_abstract_mesh(step.mesh.abstract_mesh):
        # The difference leaves out the weights that are kept.
        kept = _kept_bytes(model, 2 * shards, length) - _kept_bytes(model, shards, length)
    return step.layout.rows * kept // shards


def _kept_bytes(model: Model, rows: int, length: int) -> int:
    def residuals(params: Any, ids: jax.Array) -> Any:
        def encode(params: Any) -> Any:
            return model.apply({"params": params}, ids, segment_ids=ids, method="encode")

        return jax.vjp(encode, params)[1]

    kept = jax.eval_shape(
        residuals, param_shapes(model), jax.ShapeDtypeStruct((rows, length), jnp.int32)
    )
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))


def _shard_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
