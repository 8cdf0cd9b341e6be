"""Models on all the Hopper kernels together, against their float32 selves on the reference."""

import jax
import numpy as np
import pytest

from tests.support.helpers import VOCAB_SIZE, tiny_model
from tests.support.hopper import hopper_kernels

KERNELS = [
    *(f"attention_{name}" for name in ("forward", "d_query", "d_key_value")),
    *("norm_forward", "norm_backward", "rope_matmul", "rope_backward"),
    *("gate_matmul", "gate_backward_matmul"),
]
INTERPRETED = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
FULL_WIDTH = {"hidden_size": 768, "intermediate_size": 1024, "num_hidden_layers": 4}


def check(family, shape, packed, **settings):
    """In the output and in each weight's gradient, the kernels err about as much as xla."""
    model, params = tiny_model(family, "none", **settings)
    rng = np.random.default_rng(0)
    ids = rng.integers(VOCAB_SIZE, size=shape)
    texts = 1 + np.arange(shape[1]) // rng.integers(9, shape[1], (shape[0], 1)) if packed else None
    d_output = rng.normal(size=(*shape, model.config.hidden_size))

    def run(dtype, backend):
        def forward(params):
            module = model.clone(dtype=dtype, attention=backend)
            return module.apply({"params": params}, ids, segment_ids=texts).last_hidden_state

        def results(params, d_output):
            # Inference and training take different paths through the kernels.
            output, pull_back = jax.vjp(forward, params)
            return {"inference": forward(params), "output": output, **pull_back(d_output)[0]}

        traced = jax.jit(results).trace(params, d_output.astype(dtype))
        found = traced.lower().compile()(params, d_output.astype(dtype))
        return jax.tree.map(lambda x: np.asarray(x, np.float32), found), str(traced.jaxpr)

    with hopper_kernels():
        found, program = run("bfloat16", "hopper")
    for kernel in KERNELS:
        assert kernel in program

    def compare(path, found, portable, expected):
        assert np.linalg.norm(found - expected) < 1.25 * np.linalg.norm(portable - expected), path

    jax.tree.map_with_path(
        compare, found, run("bfloat16", "xla")[0], run("float32", "reference")[0]
    )


@pytest.mark.parametrize(
    ("family", "heads", "shape"), [("ultrabert", 1, (1, 128)), ("modernbert", 2, (4, 32))]
)
def test_a_layer(family, heads, shape):
    check(family, shape, family == "ultrabert", num_attention_heads=heads, **INTERPRETED)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "packed", "settings"),
    [
        ("ultrabert", True, {"num_attention_heads": 6, "sliding_window": 128}),
        ("modernbert", False, {"num_attention_heads": 12, "local_attention": 128}),
    ],
)
def test_full_width(family, packed, settings):
    check(family, (8, 1024), packed, **FULL_WIDTH, **settings)
