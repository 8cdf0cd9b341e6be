"""XLA's options: ours reach the compiler, and one that it has dropped breaks nothing."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice

from flaxmodels.inference import jit_inference
from flaxmodels.ops import compiler
from flaxmodels.ops.device import target_device


@pytest.mark.parametrize(("platform", "job"), compiler._OPTIONS)
def test_this_jax_knows_every_option(platform, job):
    found = compiler.options(job, AbstractDevice("any", 1, platform))
    assert found.items() >= compiler._OPTIONS[platform, job].items()


@pytest.mark.parametrize(
    "dropped", [{"no_such_option": True}, {"xla_cpu_scheduler_type": "NO_SUCH_VALUE"}]
)
def test_a_dropped_option_is_left_out_and_the_others_stay(dropped):
    usual = compiler.options("training", AbstractDevice("any", 1, "gpu"))
    assert usual
    assert compiler.options("training", AbstractDevice("any", 1, "gpu"), dropped) == usual


def test_inference_gets_the_options_that_are_left(monkeypatch, tmp_path):
    wanted = {"no_such_option": True, "xla_dump_to": str(tmp_path)}
    monkeypatch.setitem(compiler._OPTIONS, (target_device().platform, "inference"), wanted)
    assert jit_inference(jnp.square)(3.0) == 9
    assert any("square" in path.name for path in tmp_path.iterdir())


def test_options_can_be_asked_for_while_tracing_under_a_mesh():
    def traced(x):
        more = {"xla_backend_optimization_level": 2}
        assert compiler.options("training", target_device(), more).items() >= more.items()
        return x

    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("fsdp",))):
        jax.jit(traced)(1.0)
