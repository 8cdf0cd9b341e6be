import jax.numpy as jnp
import numpy as np
import pytest

from flaxmodels.configs import UltrabertConfig
from flaxmodels.layers.rope import rotate, rotation

FULL = "full_attention"
ORIGINAL = {"original_max_position_embeddings": 2048}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 64).tolist(),
    "long_factor": np.linspace(1, 30, 64).tolist(),
}


def tables(rope, positions, head_dim=128):
    config = UltrabertConfig(
        head_dim=head_dim, max_position_embeddings=8192, rope_parameters={FULL: rope}
    )
    positions = jnp.asarray(positions)[None]
    return rotation(
        config.rope_parameters[FULL], head_dim, 8192, positions, lambda: positions.max() + 1
    )


def torch_tables(rope, positions, head_dim=128):
    torch = pytest.importorskip("torch")
    ultrabert = pytest.importorskip("transformers.models.ultrabert.modeling_ultrabert")
    config = ultrabert.UltrabertConfig(
        head_dim=head_dim,
        max_position_embeddings=8192,
        rope_parameters={FULL: dict(rope)},
        layer_types=[FULL],
        num_hidden_layers=1,
    )
    embedding = ultrabert.UltrabertRotaryEmbedding(config)
    found = embedding(torch.zeros(1), torch.tensor(positions)[None], FULL)
    return [table[..., : head_dim // 2].numpy() for table in found]


@pytest.mark.parametrize(
    ("rope", "head_dim"),
    [
        ({"rope_theta": 10_000.0}, 128),
        ({"rope_theta": 640_000.0}, 128),
        ({"rope_theta": 2_560_000.0}, 128),
        ({"rope_theta": 10_000.0}, 64),
        ({"rope_theta": 160_000.0}, 64),
        ({"type": "linear", "factor": 3.0}, 128),
        ({"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.4}, 128),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **ORIGINAL,
            },
            128,
        ),
        ({"rope_type": "yarn", "factor": 4.0, **ORIGINAL}, 128),
        ({"rope_type": "yarn", "factor": None, "beta_fast": 16, "beta_slow": 2, **ORIGINAL}, 128),
        ({"rope_type": "yarn", "factor": 3.0, "mscale": 0.7, "mscale_all_dim": 1.3}, 128),
        ({"rope_type": "yarn", "factor": 3.0, "attention_factor": 0.8}, 128),
        ({**LONGROPE, **ORIGINAL}, 128),
        ({**LONGROPE, "factor": 2.0}, 128),
    ],
)
@pytest.mark.parametrize("last", [2047, 32_767])
def test_tables_equal_transformers_at_far_positions(rope, head_dim, last):
    positions = np.linspace(0, last, 16).astype(int)
    expected = torch_tables(rope, positions, head_dim)
    np.testing.assert_allclose(tables(rope, positions, head_dim), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("last", [8191, 20_000])
def test_dynamic_scaling_follows_the_length(last):
    # Past the trained length the frequencies are computed on the device, and may differ in a bit.
    rope, positions = {"rope_type": "dynamic", "factor": 2.0}, np.array([0, 1, 30, last])
    found, expected = np.array(tables(rope, positions)), np.array(torch_tables(rope, positions))
    compared = np.s_[:] if last < 8192 else np.s_[:, :, :3]
    np.testing.assert_allclose(found[compared], expected[compared], rtol=0, atol=1e-5)


@pytest.mark.parametrize(("theta", "head_dim"), [(2_560_000.0, 128), (160_000.0, 64)])
def test_bfloat16_is_turned_by_float32_angles(theta, head_dim):
    positions = np.array([257, 4095, 8191])
    # The pair (1, 0) turns into (cos, sin).
    units = jnp.tile(jnp.repeat(jnp.array([1, 0], jnp.bfloat16), head_dim // 2), (1, 3, 1))
    rotated = rotate(units, *tables({"rope_theta": theta}, positions, head_dim))
    angles = positions[:, None] * theta ** -(np.arange(0, head_dim, 2) / head_dim)
    expected = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    np.testing.assert_allclose(rotated[0], expected, atol=0.01)
