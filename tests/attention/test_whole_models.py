"""Models on all the Hopper kernels together, against their float32 selves on the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import VOCAB_SIZE, tiny_model
from tests.hopper import hopper_kernels

SHAPES = {
    "ultrabert": {"num_attention_heads": 1, "layer_types": ["sliding_attention"]},
    "modernbert": {"num_attention_heads": 2},
}
ON_A_CARD = {"hidden_size": 768, "intermediate_size": 1024, "num_hidden_layers": 6}


def errors(family, rows, length, packed, transform, **settings):
    """The bfloat16 errors of the kernels and of xla, over `transform`'s results."""
    model, params = tiny_model(family, "none", **settings)
    rng = np.random.default_rng(0)
    ids = rng.integers(VOCAB_SIZE, size=(rows, length))
    segment_ids = 1 + np.arange(length) // rng.integers(9, length, (rows, 1)) if packed else None

    def run(dtype, backend):
        def forward(params):
            module = model.clone(dtype=dtype, attention=backend)
            return module.apply({"params": params}, ids, segment_ids=segment_ids).last_hidden_state

        traced = jax.jit(transform(forward)).trace(params)
        leaves = jax.tree.leaves(traced.lower().compile()(params))
        return np.concatenate([np.asarray(x, np.float32).ravel() for x in leaves]), traced.jaxpr

    expected, _ = run("float32", "reference")
    portable, _ = run("bfloat16", "xla")
    with hopper_kernels():
        found, program = run("bfloat16", "hopper")
    return np.linalg.norm(found - expected), np.linalg.norm(portable - expected), str(program)


@pytest.mark.parametrize(("family", "packed"), [("ultrabert", True), ("modernbert", False)])
def test_kernels_are_as_exact_as_xla(family, packed):
    settings = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    ours, xla, program = errors(family, 2, 128, packed, lambda f: f, **settings, **SHAPES[family])
    assert "paired_matmul" in program
    assert ours < 1.1 * xla


def gradient_of(forward):
    return jax.grad(lambda params: jnp.sin(forward(params).astype(jnp.float32)).sum())


@pytest.mark.gpu
@pytest.mark.parametrize("transform", [lambda f: f, gradient_of], ids=["outputs", "gradients"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ultrabert", {"num_attention_heads": 6, "sliding_window": 128}),
        ("modernbert", {"num_attention_heads": 12, "local_attention": 128}),
    ],
)
def test_kernels_are_as_exact_as_xla_at_full_width(family, settings, transform):
    ours, xla, _ = errors(family, 8, 1024, True, transform, **ON_A_CARD, **settings)
    assert ours < 1.1 * xla
