"""The Hopper kernels on the first-use check's cases: on the card, or under the race detector."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxmodels.attention import attention
from flaxmodels.diagnosis import first_use
from flaxmodels.layers.activations import activate
from tests.support.helpers import assert_close, tiny_model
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


def test_a_last_tile_that_moves_back_stores_no_row_twice():
    (x,) = first_use._drawn(jnp.bfloat16, (1, 1280, 1, 64))
    options = {"window": (64, 64), "segment_ids": np.arange(1280)[None] // 500 + 1}
    with hopper_kernels():
        found = jax.device_get(attention(x, x, x, backend="hopper", **options))
    assert_close(found, attention(x, x, x, backend="reference", **options), 2e-2)


def tilings(shapes_and_options):
    """Each kernel's tiling in these calls, with whether it has ids and a tile that moves back."""
    from flaxmodels.ops.hopper.attention import launch

    found, choose = set(), launch.tiling_for

    def noted(kernel, rows, columns, scoring):
        tiling, (_, length, _, head_dim) = (
            choose(kernel, rows, columns, scoring),
            rows["factor"].shape,
        )
        found.add((kernel, head_dim, tiling, "ids" in rows, length % (64 * tiling.strips) > 0))
        return tiling

    jax.clear_caches()
    with hopper_kernels(), mock.patch.object(launch, "tiling_for", noted):
        for shape, options in shapes_and_options:
            x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
            attend = functools.partial(attention, backend="hopper", **options)
            jax.eval_shape(jax.grad(lambda x, attend=attend: attend(x, x, x).sum()), x)
    return found


def test_the_check_takes_the_tilings_of_pretraining():
    calls = [
        ((1, length, 1, head_dim), {"window": window, "segment_ids": np.ones((1, length))})
        for length, head_dim in ((2048, 128), (32_768, 128), (8192, 256))
        for window in ((128, 128), None)
    ]
    samples = first_use._hopper_samples(small=False).values()
    assert tilings(calls) <= tilings((sample.query, sample.options) for sample in samples)


def traced_gradients(axis, mapped):
    """The program of a model's gradients, with its batch split over a mesh axis of that name."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}
    model, params = tiny_model("ultrabert", "none", dtype="bfloat16", num_hidden_layers=1, **sizes)
    model = model.clone(attention="hopper")
    gradients = jax.grad(lambda params, ids: model.apply({"params": params}, ids)[0].sum())
    if mapped:
        gradients = jax.shard_map(gradients, in_specs=(jax.P(), jax.P(axis)), out_specs=jax.P())
    mesh = jax.sharding.AbstractMesh((2,), (axis,), (jax.sharding.AxisType.Auto,))
    with hopper_kernels(), jax.sharding.use_abstract_mesh(mesh):
        return str(jax.make_jaxpr(gradients)(params, np.ones((2, 128), int)))


@pytest.mark.parametrize(
    ("axis", "mapped", "is_fused"),
    [("fsdp", False, True), ("data", True, True), ("data", False, False), ("tensor", False, False)],
)
def test_layers_are_fused_where_each_device_knows_its_rows(axis, mapped, is_fused):
    program = traced_gradients(axis, mapped)
    assert "attention_d_query" in program
    assert ("norm_backward" in program) == ("gate_backward_matmul" in program) == is_fused
