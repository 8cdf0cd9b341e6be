"""What is particular to splash attention. test_backends.py has its edge cases."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice

from flaxmodels import UserError
from flaxmodels.attention import attention
from flaxmodels.attention.api import checked_spec
from flaxmodels.configs.tpu import TpuConfig
from flaxmodels.ops import tpu
from flaxmodels.ops.tpu import tiling
from tests.support.helpers import assert_close
from tests.support.splash import pretending, splash_kernels

interpreted = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the interpreter")


def segments(*rows):
    """Returns segment ids from each row's (id, tokens) runs."""
    return np.stack([np.repeat(*zip(*row, strict=True)) for row in rows])


def check(config, heads=(1, 1), wrap=lambda attend: attend, **options):
    """Holds splash in bfloat16 to the float32 reference, and returns its output."""
    rng = np.random.default_rng(0)
    query = (*options["segment_ids"].shape, heads[0], 64)
    key = (*options.get("key_segment_ids", options["segment_ids"]).shape, heads[1], 64)
    operands = [jnp.asarray(rng.normal(size=x), jnp.bfloat16) for x in (query, key, key, query)]

    @functools.partial(jax.jit, static_argnums=0)
    def run(backend, *operands):
        attend = wrap(functools.partial(attention, backend=backend, **options))
        output, pull_back = jax.vjp(attend, *operands[:3])
        return output, *pull_back(operands[3])

    with splash_kernels(), tpu.configured(config):
        found = jax.device_get(run("tpu", *operands))
    expected = run("reference", *(x.astype(jnp.float32) for x in operands))
    for name, actual, wanted in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
        assert_close(actual, wanted, 2e-2, name=name)
    return found[0]


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("fused", [False, True])
def test_each_row_follows_its_own_documents(fused):
    ids = segments([(9, 128), (0, 128), (-4, 50), (9, 70)], [(1, 100), (2, 150), (3, 126)])
    config = TpuConfig(global_block=128, fused_backward=fused)
    check(config, (2, 1), jax.checkpoint, segment_ids=ids)


@pytest.mark.usefixtures("quick_compile")
def test_rows_laid_end_to_end_keep_their_windows_and_a_query_without_keys_yields_zeros():
    ids = segments([(1, 200), (2, 56)], [(2, 56), (1, 200)])
    key_ids = segments([(1, 384)], [(3, 100), (1, 284)])
    output = check(TpuConfig(), segment_ids=ids, key_segment_ids=key_ids, window=(30, 140))
    assert not output[ids == 2].any()


@pytest.mark.slow
@pytest.mark.parametrize("longest", [200, 700, 1800])
def test_each_width_of_the_grid(longest):
    ids = 1 + np.arange(2048)[None] // longest
    check(TpuConfig(global_block=128), segment_ids=ids)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_blocks_that_are_computed_in_parts(fused):
    ids = segments([(1, 500), (2, 1500), (0, 48)], [(1, 1024), (2, 1024)])
    check(TpuConfig(global_block=1024, fused_backward=fused), segment_ids=ids, window=(None, 0))


@pytest.mark.slow
def test_rows_whose_tables_exceed_scalar_memory_take_several_calls(monkeypatch):
    monkeypatch.setattr(tiling, "_MOST_STEPS", 2 * 2 * 128)
    ids = segments(*([(1, first), (2, 256 - first)] for first in (128, 5, 200, 128)))
    check(TpuConfig(), segment_ids=ids, window=(64, 64))


def copy_blocks(source, destination):
    """Copies block `source(i)` to block `destination(i)`, on core i of two."""

    def copy(x_ref, y_ref):
        y_ref[...] = x_ref[...]

    x = jnp.ones((16, 128))
    return pl.pallas_call(
        copy,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(2,),
        in_specs=[pl.BlockSpec((8, 128), lambda i: (source(i), 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i: (destination(i), 0)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
    )(x).block_until_ready()


@interpreted
@pytest.mark.parametrize(
    ("source", "destination", "finding"),
    [(lambda i: i, lambda i: 0, "RACE DETECTED"), (lambda i: i + 1, lambda i: i, "Out-of-bounds")],
    ids=["race", "bounds"],
)
def test_the_interpreter_finds_a_fault_and_then_passes_a_sound_kernel(source, destination, finding):
    with pytest.raises(Exception, match=finding), splash_kernels():
        copy_blocks(source, destination)
    with splash_kernels():
        assert copy_blocks(lambda i: i, lambda i: i).sum() == 16 * 128


def chosen(kind, length, window=None, packed=False, head_dim=128):
    x = jax.ShapeDtypeStruct((1, length, 1, head_dim), jnp.bfloat16)
    ids = np.ones((1, length), np.int32) if packed else None
    with pretending(kind):
        found = tiling.choose_tiling(x, x, checked_spec(x, x, window=window, segment_ids=ids))
    return found.block, found.fused_backward


@pytest.mark.parametrize(
    ("call", "block", "fused"),
    [
        (("TPU v5p", 32_768, (128, 128)), 128, False),
        (("TPU v5p", 8192, (4095, 0)), 1024, False),
        (("TPU v5p", 8192, (None, 0)), 1024, True),
        (("TPU v5p", 32_768), 1024, False),
        (("TPU v5p", 768), 256, True),
        (("TPU v5p", 513), 128, True),
        (("TPU v5 lite", 2048, None, True), 512, False),
        (("TPU v5 lite", 512, None, True), 512, True),
        (("TPU v6 lite", 2048, None, True), 1024, False),
        (("TPU v6 lite", 2048, None, False, 256), 512, True),
        (("TPU v4", 2048), 512, False),
        (("TPU v99", 2048), 512, False),
    ],
)
def test_the_tiling_suits_the_chip_and_the_call(call, block, fused):
    assert chosen(*call) == (block, fused)


def test_run_keys_replace_the_defaults_but_keep_memory_linear():
    with tpu.configured(TpuConfig(band_block=512, global_block=2048, fused_backward=True)):
        assert chosen("TPU v4", 4096, (128, 128)) == (512, False)
        assert chosen("TPU v4", 4096, packed=True) == (2048, True)
        assert chosen("TPU v4", 32_768) == (2048, False)


def test_a_jitted_function_is_traced_again_for_other_run_keys():
    block = jax.jit(lambda: chosen("TPU v4", 2048)[0])
    with tpu.configured(TpuConfig(global_block=256)):
        assert block() == 256
    assert block() == 512


def test_a_block_size_that_splash_lacks_is_refused():
    with pytest.raises(UserError, match=r"tpu\.band_block = 100: .* one of \(128, "):
        TpuConfig(band_block=100)


@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [
        ("float32", {}, "bfloat16"),
        ("bfloat16", {"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)}, "dropout"),
        ("bfloat16", {"positions": np.zeros((1, 128))}, "positions"),
    ],
)
def test_what_splash_would_drop_is_refused(dtype, options, reason):
    x = jax.ShapeDtypeStruct((1, 128, 1, 128), jnp.dtype(dtype))
    assert reason in tpu.unsupported(x, x, checked_spec(x, x, **options))


@pytest.fixture
def options(monkeypatch):
    for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    return lambda kind, job="training": tpu.compiler_options(job, AbstractDevice(kind, 1, "tpu"))


def test_compiler_options_follow_the_generation(options):
    fusion, vmem = "xla_tpu_enable_async_collective_fusion", "xla_tpu_scoped_vmem_limit_kib"
    assert options("TPU v6 lite")[fusion] == "true"
    assert options("TPU v5")[fusion] == "false"
    assert vmem in options("TPU v6 lite").keys() - options("TPU v5").keys()
    assert options("TPU v99") == options("TPU v6 lite", "inference") == {}


@pytest.mark.parametrize(
    "flag",
    [
        "--xla_tpu_enable_async_collective_fusion=false",
        "--noxla_enable_async_all_gather",
        "--xla_tpu_enable_sparse_core_collective_offload_all_gather=true",
    ],
)
def test_a_users_own_flag_displaces_its_whole_group(options, monkeypatch, flag):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--xla_tpu_scoped_vmem_limit_kib=65536 {flag}")
    assert set(options("TPU v5 lite")) == {
        "xla_tpu_enable_data_parallel_all_reduce_opt",
        "xla_tpu_data_parallel_opt_different_sized_ops",
    }


def test_the_package_imports_without_pallas():
    program = "import sys, flaxmodels.ops.tpu; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
