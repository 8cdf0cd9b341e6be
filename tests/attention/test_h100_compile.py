"""The real GPU compiler on our kernels and on a whole training step, with no GPU."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from flaxmodels import models
from flaxmodels.attention import attention
from flaxmodels.configs import ModernBertConfig, UltrabertConfig
from flaxmodels.configs.run_files import load_run_config
from flaxmodels.diagnosis import first_use
from flaxmodels.ops import trust
from flaxmodels.sharding import make_mesh
from flaxmodels.train.step import TrainStep
from tests.attention.test_whole_models import KERNELS
from tests.support.h100 import absent_h100s

pytestmark = pytest.mark.slow

ATTENTION_KERNELS = {"attention_forward", "attention_d_query", "attention_d_key_value"}


@pytest.fixture
def compile_without_spills(monkeypatch, capfd):
    """Compiles a lowered program, and returns it with the names of our kernels in it."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def compile_program(lowered):
        program = lowered.compile()
        report = r"properties for (\w+)_mosaic_gpu_kernel\s+.* (\d+) bytes spill stores"
        kernels = re.findall(report, "".join(capfd.readouterr()))
        assert [name for name, spilled in kernels if int(spilled)] == []
        return program, {name for name, _ in kernels}

    return compile_program


def lowered_for_one_h100(function, *operands):
    mesh = make_mesh(devices=absent_h100s(1))
    whole = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, in_shardings=whole).lower(*operands)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("window", "kv_heads", "soft_cap"),
    [((128, 128), 8, None), (None, 8, None), ((4095, 0), 4, 50.0)],
    ids=["band", "global", "gemma"],
)
def test_attention_has_no_spills(compile_without_spills, head_dim, window, kv_heads, soft_cap):
    def output_and_gradients(query, key, value, segment_ids):
        options = {"window": window, "segment_ids": segment_ids, "soft_cap": soft_cap}
        output, pull_back = jax.vjp(
            functools.partial(attention, backend="gpu", **options), query, key, value
        )
        return output, pull_back(output)

    query, key = (jax.ShapeDtypeStruct((2, 8192, n, head_dim), jnp.bfloat16) for n in (8, kv_heads))
    ids = jax.ShapeDtypeStruct((2, 8192), jnp.int32)
    _, kernels = compile_without_spills(
        lowered_for_one_h100(output_and_gradients, query, key, key, ids)
    )
    assert kernels == ATTENTION_KERNELS


@pytest.mark.parametrize(
    "config",
    [
        UltrabertConfig(hidden_size=768, intermediate_size=1024, num_attention_heads=6),
        ModernBertConfig(),
    ],
    ids=["ultrabert", "modernbert"],
)
def test_inference_has_no_spills(compile_without_spills, config):
    model = models.model_class(config, "none")(config, jnp.bfloat16, "gpu")
    ids = jax.ShapeDtypeStruct((8, 512), jnp.int32)
    lowered = lowered_for_one_h100(model.apply, {"params": models.param_shapes(model)}, ids, ids)
    assert compile_without_spills(lowered)[1] == {
        "attention_forward",
        "norm_forward",
        "rope_matmul",
        "gate_matmul",
    }


@pytest.mark.parametrize(("preset", "rows"), [("ultrabert-150m", 80), ("ultrabert-150m-32k", 8)])
def test_a_training_step_compiles_for_8_h100s(compile_without_spills, preset, rows):
    config = load_run_config(
        preset, [f"batch_size={rows}", "accumulation=1", "attention=gpu", "unroll=false"]
    )
    step = TrainStep(config, make_mesh(fsdp=8, devices=absent_h100s(8)))
    program, kernels = compile_without_spills(step.lower())
    assert kernels == set(KERNELS)
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 75 * 2**30
    # The kernels work on a device's own rows, which they would not if the batch were gathered.
    assert f"bf16[{rows // 8},{config.data.length},6,128]" in program.as_text()
    assert f"bf16[{rows},{config.data.length},6,128]" not in program.as_text()


@pytest.mark.parametrize("name", ["inference/kernels", "inference/library"])
def test_the_estimate_meets_its_target_and_counts_the_models_flops(name):
    absent_h100s(1)
    from benchmarks.estimate import costs, programs

    spent = collections.Counter()
    for kind, _, seconds in costs.costs(programs.PROGRAMS[name].compile().as_text()):
        spent[kind] += seconds
    flops = 2 * 64 * 512 * 24 * 768 * (4 * 768 + 3 * 1024)
    assert spent["matmuls"] == pytest.approx(flops / costs.FLOPS, rel=0.05)
    # Each of the 48 norms reads float32 and writes bfloat16.
    least = 48 * 64 * 512 * 768 * 6 / costs.BYTES
    assert least < spent["rest"] <= 1e-3 * programs.PROGRAMS[name].target


@pytest.mark.parametrize("kernel", trust.KERNELS)
def test_the_first_use_check_compiles_without_spills_in_little_memory(
    compile_without_spills, kernel
):
    with jax.sharding.use_abstract_mesh(make_mesh(devices=absent_h100s(1)).abstract_mesh):
        cases = list(first_use.cases(kernel))
    assert cases
    for case in cases:
        lowered = lowered_for_one_h100(functools.partial(first_use.error, case), case.operands)
        assert compile_without_spills(lowered)[0].memory_analysis().temp_size_in_bytes < 1e9
