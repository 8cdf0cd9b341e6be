"""UltraBERT-150M's training step, lowered for 256 TPU chips that are not there.

Lowering checks shapes, shardings and Pallas's rules for TPUs. It stops short of the TPU compiler.
"""

import collections
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from flaxmodels.attention import attention
from flaxmodels.configs.run_files import load_run_config
from flaxmodels.configs.tpu import TpuConfig
from flaxmodels.ops import tpu
from flaxmodels.sharding import MESH_AXES
from flaxmodels.train.step import TrainStep

CORES = {"TPU v4": 2, "TPU v5 lite": 1, "TPU v5": 2, "TPU v6 lite": 1}
SHORT = ("ultrabert-150m", 2048, (16, 16, 1))
LONG = ("ultrabert-150m-32k", 32_768, (16, 8, 2))
QUICK = [("TPU v6 lite", SHORT), ("TPU v5", LONG)]


def absent_mesh(kind, shape):
    chip = AbstractDevice(kind, CORES[kind], "tpu")
    return AbstractMesh(shape, MESH_AXES, (AxisType.Auto,) * 3, abstract_device=chip)


def count_kernels(program):
    calls = [line for line in program.splitlines() if "@tpu_custom_call" in line]
    return collections.Counter(re.search(r"splash_mha_(fwd|dq|dkv)", call)[1] for call in calls)


@pytest.mark.parametrize(
    ("kind", "preset", "length", "mesh_shape"),
    [
        pytest.param(kind, *run, marks=() if (kind, run) in QUICK else pytest.mark.slow)
        for kind in CORES
        for run in (SHORT, LONG)
    ],
)
def test_the_step_calls_splash_forward_and_backward(kind, preset, length, mesh_shape):
    config = load_run_config(preset, ["remat=save_attention"])
    assert config.data.length == length
    program = TrainStep(config, absent_mesh(kind, mesh_shape)).lower("tpu").as_text()

    assert "mhlo.num_partitions = 256" in program
    kernels = count_kernels(program)
    # The band and the global layers each have their own kernels.
    assert min(kernels[name] for name in ("fwd", "dq", "dkv")) >= 2
    # The policy keeps attention's output, so that the forward kernels do not run again.
    assert kernels["fwd"] == kernels["dq"]
    assert not re.search(rf"tensor<(\d+x){{2,}}{length}x{length}x(f32|bf16|i1)>", program)


@pytest.mark.parametrize(
    ("packed", "config"), [(False, TpuConfig()), (True, TpuConfig(fused_backward=True))]
)
def test_the_fused_backward_pass_is_one_kernel(packed, config):
    def loss(query, key, ids):
        options = {"window": (None, 0), "soft_cap": 50.0, "segment_ids": ids if packed else None}
        return attention(query, key, key, backend="tpu", **options).sum()

    query, key = (jax.ShapeDtypeStruct((2, 4096, heads, 256), jnp.bfloat16) for heads in (8, 4))
    ids = jax.ShapeDtypeStruct((2, 4096), jnp.int32)
    mesh = absent_mesh("TPU v6 lite", (1, 1, 1))
    with jax.sharding.use_abstract_mesh(mesh), tpu.configured(config):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(query, key, ids)
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert count_kernels(program) == {"fwd": 1, "dkv": 1}


def test_a_runs_keys_reach_the_kernels():
    config = load_run_config("ultrabert-150m", ["remat=none", "tpu.fused_backward=true"])
    kernels = count_kernels(
        TrainStep(config, absent_mesh("TPU v5", (16, 16, 1))).lower("tpu").as_text()
    )
    # Only the bands still have a kernel for the queries' gradient.
    assert 0 < kernels["dq"] < kernels["dkv"]
