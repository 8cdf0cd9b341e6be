"""The bfloat16 norm, whose backward pass reads its result, against flax's norms in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxmodels.layers.norm import Norm
from tests.support.helpers import assert_close

X, D_X = 3 + 20 * np.random.default_rng(0).standard_normal((2, 2, 50, 64), np.float32)
# Checkpoints hold scales that are negative, tiny or zero.
SCALE = np.float32([0, 1e-30, -1e-9, 300, *np.linspace(-2, 2, 60)])


def ours_and_flaxs(centered):
    theirs = nn.LayerNorm(1e-6, use_bias=False) if centered else nn.RMSNorm(1e-6)
    return [
        lambda x, scale, module=module: module.apply({"params": {"scale": scale}}, x)
        for module in (Norm(1e-6, jnp.bfloat16, centered), theirs)
    ]


@pytest.mark.parametrize("centered", [False, True])
def test_both_modes_of_differentiation_equal_flaxs(centered):
    def derivatives(norm):
        result, pull_back = jax.vjp(norm, X, SCALE)
        d_result = D_X.astype(jnp.bfloat16).astype(result.dtype)
        tangent = jax.jvp(norm, (X, SCALE), (D_X, np.ones_like(SCALE)))[1]
        return norm(X, SCALE), result, *pull_back(d_result), tangent

    for found, expected in zip(*map(derivatives, ours_and_flaxs(centered)), strict=True):
        assert_close(found, expected, 2**-8)


def test_the_float32_input_is_not_kept():
    _, pull_back = jax.vjp(ours_and_flaxs(False)[0], X, SCALE)
    assert sum(x.nbytes for x in jax.tree.leaves(pull_back)) < 0.6 * X.nbytes
