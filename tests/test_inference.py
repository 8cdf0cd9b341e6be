import jax
import numpy as np

from flaxmodels.inference import jit_inference


def test_it_runs_alone_and_under_any_transformation():
    power = jit_inference(lambda exponent, x: x**exponent, static_argnums=0)
    assert power(2, 3.0) == 9
    assert jax.jit(lambda x: x + power(2, 3.0))(1.0) == 10
    assert jax.grad(lambda x: power(2, x))(3.0) == 6
    assert jax.vmap(lambda x: power(2, x))(np.arange(3)).tolist() == [0, 1, 4]
