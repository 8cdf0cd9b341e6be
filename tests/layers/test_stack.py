import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxmodels.layers.stack import Pattern, find_pattern, scan_layers

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize(
    ("types", "pattern"),
    [
        ("llg" * 8, Pattern(0, 3, 8)),
        ("lg" * 13, Pattern(0, 2, 13)),
        ("g" * 30, Pattern(0, 1, 30)),
        ("gg" + "llg" * 4 + "l", Pattern(1, 3, 4)),
        ("lg", Pattern(0, 2, 1)),
    ],
)
def test_the_pattern_leaves_the_fewest_layers_to_compile(types, pattern):
    assert find_pattern(types) == pattern


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text("lg", min_size=1, max_size=14))
def test_each_layer_gets_its_own_type_and_input_in_order(types):
    def step(layer_type, count, own):
        return count + 1, jnp.stack([count, own, ord(layer_type)])

    with jax.disable_jit():
        count, seen = scan_layers(step, 0, 10 * np.arange(len(types)), types)
    assert count == len(types)
    assert seen.tolist() == [[i, 10 * i, ord(kind)] for i, kind in enumerate(types)]
