"""The Hopper kernels on the first-use check's cases: on the card, or under the race detector."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxmodels.attention import attention
from flaxmodels.diagnosis import first_use
from flaxmodels.layers.activations import activate
from tests.support.hopper import hopper_kernels

IS_INTERPRETED = jax.default_backend() == "cpu"


def error_of(kernel, name):
    with hopper_kernels():
        (case,) = (x for x in first_use.cases(kernel, IS_INTERPRETED) if x.name == name)
        (error,) = first_use.errors([case])
    print(f"{name}: {error:.2g}")
    return error


@pytest.mark.parametrize(
    "name",
    [
        "RMS norm",
        "layer norm",
        "RoPE on heads of 128",
        "RoPE on heads of 64",
        "MLP with silu",
        "MLP with gelu",
        "MLP with gelu_pytorch_tanh",
    ],
)
def test_fused_layer(name):
    # With this margin, rounding on a card cannot fail the check.
    assert error_of("fused", name) < first_use.TOLERANCE / 3


@pytest.mark.slow
@pytest.mark.parametrize("name", first_use._hopper_samples(True))
def test_attention(name):
    assert error_of("hopper", name) < first_use.TOLERANCE / 3


@pytest.mark.skipif(not IS_INTERPRETED, reason="only the interpreter detects races")
def test_the_detector_finds_the_race_that_the_fence_prevents():
    x, ids = jnp.ones((1, 384, 1, 64), jnp.bfloat16), np.arange(384)[None] // 250 + 1
    with (
        hopper_kernels(),
        mock.patch("flaxmodels.ops.hopper.pipeline.finish_reading"),
        pytest.raises(Exception, match="RACE DETECTED"),
    ):
        try:
            attention(x, x, x, segment_ids=ids, scale=0.3, backend="hopper").block_until_ready()
        finally:
            jax.clear_caches()


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_pytorch_tanh"])
def test_a_kernels_activation_and_slope_are_the_layers(name):
    from flaxmodels.ops.hopper.layers import ACTIVATIONS

    x = jnp.concatenate([jnp.linspace(-9, 9, 1001), jnp.array([-1e4, 1e4])])
    share, slope = ACTIVATIONS[name](x)
    expected = jax.jvp(lambda x: activate(name, x), (x,), (jnp.ones_like(x),))
    np.testing.assert_allclose((x * share, share + x * slope), expected, rtol=1e-6, atol=1e-5)
