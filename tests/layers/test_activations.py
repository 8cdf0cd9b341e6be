import typing

import jax
import numpy as np
import pytest

from flaxmodels.configs import ModernBertConfig, UltrabertConfig
from flaxmodels.configs.fields import Activation
from flaxmodels.layers.activations import activate
from flaxmodels.models.ultrabert import UltrabertPredictionHead

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize("name", typing.get_args(Activation))
def test_values_and_slopes_equal_transformers(name):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.activations").ACT2FN[name]
    x = np.linspace(-12.1, 12.2, 50, dtype=np.float32)
    tensor = torch.tensor(x, requires_grad=True)
    expected = theirs(tensor)
    expected.sum().backward()
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda x: activate(name, x))))(x)
    np.testing.assert_allclose(values, expected.detach(), rtol=1e-6, atol=2e-6)
    np.testing.assert_allclose(slopes, tensor.grad, rtol=1e-6, atol=1e-5)


def test_modernbert_has_the_exact_gelu():
    value = activate(ModernBertConfig().hidden_activation, np.float32(-3))
    assert value == pytest.approx(-0.00405, abs=5e-6)


def test_ultraberts_head_has_the_tanh_gelu():
    config = UltrabertConfig(hidden_size=2, num_attention_heads=1, prediction_head_size=2)
    # The first GELU leaves 30 as it is, so that the second sees -3.
    params = {"linear1": {"kernel": np.eye(2)}, "linear2": {"kernel": -0.1 * np.eye(2)}}
    values = UltrabertPredictionHead(config, "float32").apply({"params": params}, np.full(2, 30.0))
    np.testing.assert_allclose(values, -0.00364, atol=5e-6)
