import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxmodels.layers.context import Aux, Context
from flaxmodels.layers.stack import LayerStack, Pattern, find_pattern, scan_layers, with_remat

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


class Counting(nn.Module):
    """Has a parameter, a variable that it changes, a key of its own, and something to sow."""

    @nn.compact
    def __call__(self, x, context):
        calls = self.variable("counters", "calls", jnp.zeros, ())
        if not self.is_initializing():
            calls.value += 1
        self.sow("losses", "mean", x.mean())
        self.sow("draws", "noise", jax.random.normal(self.make_rng("routing")))
        return x + self.param("step", nn.initializers.ones, ()), Aux()


@pytest.mark.parametrize("remat", [None, "full"])
def test_the_stack_passes_on_every_collection_and_every_key(remat):
    stack, x = LayerStack(with_remat(Counting, remat), "glglgll"), jnp.zeros((1, 1, 1))
    contexts = dict.fromkeys("lg", Context(None, None, (None, None), "xla"))
    fresh = stack.init(jax.random.key(0), x, contexts)
    assert fresh["counters"]["calls"].tolist() == [0] * 7

    def run(seed):
        variables = {"params": fresh["params"], "counters": {"calls": jnp.arange(7.0)}}
        rngs, mutable = {"routing": jax.random.key(seed)}, ["counters", "losses", "draws"]
        return stack.apply(variables, x, contexts, rngs=rngs, mutable=mutable)[1]

    changed = run(1)
    assert changed["counters"]["calls"].tolist() == list(range(1, 8))
    assert [x.tolist() for x in changed["losses"]["mean"]] == [list(range(7))]
    draws = [each["draws"]["noise"][0] for each in (changed, run(2))]
    assert len(np.unique(draws)) == 14


def test_a_stack_that_is_called_twice_captures_intermediates():
    stack, x = LayerStack(Counting, "llg"), jnp.zeros((1, 1, 1))
    contexts = dict.fromkeys("lg", Context(None, None, (None, None), "xla"))
    _, captured = stack.apply(
        stack.init(jax.random.key(0), x, contexts),
        method=lambda stack: stack(stack(x, contexts)[0], contexts),
        rngs={"routing": jax.random.key(0)},
        mutable="counters",
        capture_intermediates=True,
    )
    assert captured["counters"]["calls"].tolist() == [2, 2, 2]
