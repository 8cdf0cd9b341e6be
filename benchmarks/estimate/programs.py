"""The programs that are estimated, lowered for one absent H100 under the options that users get."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.estimate.h100 import absent_h100s
from flaxmodels import models
from flaxmodels.configs import ModelConfig
from flaxmodels.configs.run_files import load_run_config
from flaxmodels.generation import GenerationConfig, steps
from flaxmodels.generation.sampling import Sampler
from flaxmodels.layers.cache import KVCache
from flaxmodels.ops import compiler
from flaxmodels.sharding import make_mesh
from flaxmodels.train.model_configs import model_config
from flaxmodels.train.step import TrainStep

# With this, the compiler notes its own estimate of each fusion's time.
_WITH_COSTS = {"xla_gpu_collect_cost_model_stats": True}


def inference(attention: str, rows: int = 64, length: int = 512) -> jax.stages.Compiled:
    """Compiles UltraBERT-150M's encoder for full rows."""
    model = _model(_preset("ultrabert-150m"), "none", attention)
    ids = jax.ShapeDtypeStruct((rows, length), jnp.int32)
    return _for_inference(model.apply, {"params": _weights(model)}, ids)


def training(attention: str, settings: Mapping[str, Any]) -> jax.stages.Compiled:
    """Compiles UltraBERT-150M's pretraining step for 20 rows of 2,048 tokens."""
    config = load_run_config(
        "ultrabert-150m", {"batch_size": 20, "attention": attention, **settings}
    )
    return TrainStep(config, _mesh()).lower().compile(_WITH_COSTS)


def decoding(rows: int, capacity: int = 1024) -> jax.stages.Compiled:
    """Compiles Gemma 2 2B's greedy decode loop, for a cache of `capacity` tokens a row."""
    config = _preset("gemma-2-2b")
    model = _model(config, "causal-lm", "gpu")
    with jax.sharding.use_abstract_mesh(_mesh().abstract_mesh):
        cache = jax.eval_shape(lambda: KVCache.empty(config, model.dtype, rows, capacity))
    sampler = Sampler.of(GenerationConfig(eos_token_id=1), np.zeros((rows, 2), np.uint32))
    progress = steps.DecodeState(*np.ones((2, rows), np.int32), None, np.int32(1))
    operands = _weights(model), sampler, cache, progress, np.int32(8)
    return _for_inference(functools.partial(steps.decode, model), *operands, donate_argnums=2)


class Program(NamedTuple):
    """A way to compile a program, and the most milliseconds outside matmuls and attention."""

    compile: Callable[[], jax.stages.Compiled]
    target: float | None = None


_SCANNED = {"unroll": False, "remat": "save_matmuls"}
# An absent card cannot be checked, so the paths that `auto` chooses between are asked for by name.
PROGRAMS = {
    "inference/kernels": Program(lambda: inference("gpu"), 3),
    "inference/library": Program(lambda: inference("cudnn"), 9),
    "training/kernels": Program(lambda: training("gpu", {}), 20),
    "training/library": Program(lambda: training("cudnn", {}), 45),
    "training-scanned/kernels": Program(lambda: training("gpu", _SCANNED), 20),
    "training-scanned/library": Program(lambda: training("cudnn", _SCANNED), 45),
    "decoding/1-row": Program(lambda: decoding(1)),
    "decoding/16-rows": Program(lambda: decoding(16)),
}


def _preset(name: str) -> ModelConfig:
    return model_config(load_run_config(name))


@functools.cache
def _mesh() -> Mesh:
    return make_mesh(devices=absent_h100s(1))


def _model(config: ModelConfig, head: str, attention: str) -> models.Model:
    return models.model_class(config, head)(config, jnp.bfloat16, attention)


def _weights(model: models.Model) -> Any:
    shapes = models.param_shapes(model)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, model.dtype), shapes)


def _for_inference(
    function: Callable[..., Any], *operands: Any, **jit_options: Any
) -> jax.stages.Compiled:
    mesh = _mesh().abstract_mesh
    options = compiler.options("inference", mesh.abstract_device, _WITH_COSTS)
    whole = NamedSharding(_mesh(), PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        return (
            jax.jit(function, in_shardings=whole, **jit_options).lower(*operands).compile(options)
        )
