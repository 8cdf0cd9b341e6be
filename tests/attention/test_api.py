"""What `attention` means, what it refuses, and which back end it picks."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec

from flaxmodels.attention import attention, attention_weights, backends, reference
from flaxmodels.attention.api import checked_spec
from flaxmodels.errors import UserError
from flaxmodels.ops import hopper, tpu
from flaxmodels.sharding import make_mesh

H100, A100, T4 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "Tesla T4"
L4, B200, TURING = "NVIDIA L4", "NVIDIA B200", "NVIDIA GeForce RTX 2080 Ti"


def operands(batch=2, length=24, heads=4, kv_heads=2, head_dim=8, dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = [(batch, length, n, head_dim) for n in (heads, kv_heads, kv_heads)]
    return [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]


@pytest.mark.parametrize("window", [None, (3, 5), (4, 0), (None, 0)])
def test_the_reference_equals_pytorch(window):
    torch = pytest.importorskip("torch")
    ids = np.array([[1] * 9 + [2] * 15, [3] * 24])
    left, right = window or (None, None)
    band = torch.ones(24, 24).triu(-24 if left is None else -left)
    band = band.tril(24 if right is None else right).bool()
    mask = band & torch.from_numpy(ids[:, None, :, None] == ids[:, None, None, :])
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.tensor(np.asarray(x)).transpose(1, 2) for x in operands()),
        attn_mask=mask,
        scale=0.7,
        enable_gqa=True,
    )
    found = attention(*operands(), window=window, segment_ids=ids, scale=0.7, backend="reference")
    np.testing.assert_allclose(found, expected.transpose(1, 2), atol=1e-5)


def test_the_cap_bounds_the_scores():
    query, key = jnp.ones((1, 1, 1, 1)), jnp.array([200.0, 25.0]).reshape(1, 2, 1, 1)
    found = attention_weights(query, key, soft_cap=50.0).ravel()
    assert np.log(found[0] / found[1]) == pytest.approx(50 * (np.tanh(4) - np.tanh(0.5)), rel=1e-4)


def test_padding_yields_zeros():
    found = attention(*operands(), segment_ids=[[1] * 20 + [0] * 4, [0] * 24])
    assert found[0, :20].all() and not found[0, 20:].any() and not found[1].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (-1, 3)}, "window"),
        ({"window": 128}, r"\(left, right\)"),
        ({"soft_cap": 0.0}, "soft_cap"),
        ({"scale": -1.0}, "scale"),
        ({"dropout_rate": 0.1}, "dropout_rng"),
        ({"dropout_rate": 1.0}, "dropout_rate"),
        ({"segment_ids": np.ones((2, 23))}, r"segment_ids .* \(2, 24\)"),
        ({"backend": "flash"}, "Choose from auto"),
        ({"backend": "cudnn"}, "cudnn .* cannot serve"),
        ({"backend": "hopper"}, "hopper .* cannot serve"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        attention(*operands(), **options)


def test_operands_that_do_not_fit_are_named():
    query, key, value = operands(heads=3)
    with pytest.raises(UserError, match="key heads must divide"):
        attention(query, key, value)
    with pytest.raises(UserError, match="value is"):
        attention(query, key, value[:, 1:])
    with pytest.raises(UserError, match="dtype must agree"):
        attention(query.astype(jnp.bfloat16), key, value)


BAND = {"window": (128, 128)}
PACKED = {"segment_ids": np.ones((1, 4096), np.int32)}
DROPOUT = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "expected"),
    [
        ("cpu", "bfloat16", BAND, "xla"),
        ("TPU v5", "bfloat16", BAND | PACKED | {"soft_cap": 50.0}, "tpu"),
        ("TPU v5", "float32", BAND, "xla"),
        ("TPU v5", "bfloat16", DROPOUT, "xla"),
        (H100, "bfloat16", BAND, "hopper"),
        (H100, "bfloat16", PACKED, "hopper"),
        (H100, "bfloat16", {"soft_cap": 50.0}, "hopper"),
        (H100, "bfloat16", DROPOUT, "xla"),
        (H100, "float32", BAND, "xla"),
        (A100, "bfloat16", BAND, "cudnn"),
        (A100, "bfloat16", PACKED, "cudnn"),
        (A100, "bfloat16", PACKED | {"window": (1000, 1000)}, "xla"),
        (L4, "float16", BAND | PACKED, "cudnn"),
        (B200, "bfloat16", PACKED, "cudnn"),
        (TURING, "float16", {}, "xla"),
        (A100, "bfloat16", {"soft_cap": 50.0}, "xla"),
        (T4, "float16", {}, "xla"),
    ],
)
def test_the_back_end_picked_keeps_every_option(kind, dtype, options, expected):
    platform = {"cpu": "cpu", "TPU v5": "tpu"}.get(kind, "gpu")
    mesh = AbstractMesh((1,), ("fsdp",), abstract_device=AbstractDevice(kind, 1, platform))
    query = jax.ShapeDtypeStruct((1, 4096, 6, 128), jnp.dtype(dtype))
    spec = checked_spec(query, query, **options)
    with (
        jax.sharding.use_abstract_mesh(mesh),
        mock.patch.object(hopper, "OLDEST_JAX", (0,)),
        mock.patch.object(backends, "is_trusted", return_value=True) as is_trusted,
    ):
        assert backends.choose(platform.replace("cpu", "auto"), query, query, spec) == expected
        assert backends.choose("auto", query, query, spec) == expected
        # A check of the card takes time, so only a kernel that would serve the call is checked.
        assert is_trusted.call_args_list == [mock.call(expected, mesh)] * (expected != "xla")
        is_trusted.return_value = False
        assert backends.choose("auto", query, query, spec) == "xla"


def test_a_platform_that_is_absent_is_refused():
    absent = "gpu" if jax.default_backend() == "tpu" else "tpu"
    with pytest.raises(UserError, match=f"{absent} attention back end cannot run on"):
        attention(*operands(), backend=absent)


@pytest.mark.parametrize("ambient", [True, False], ids=["under_set_mesh", "from_the_operands"])
def test_a_kernel_gets_each_device_s_share(ambient):
    mesh = make_mesh(replica=2, fsdp=2, tensor=2, devices=jax.devices("cpu"))
    inputs = operands(batch=4, length=130, head_dim=64)
    options = {"window": (9, 9), "segment_ids": np.arange(130) // np.arange(20, 24)[:, None]}
    expected = attention(*inputs, backend="reference", **options)
    inputs = jax.device_put(inputs, NamedSharding(mesh, PartitionSpec(("replica", "fsdp"))))

    def run(query, key, value):
        return backends.run("tpu", query, key, value, checked_spec(query, key, **options))

    with (
        mock.patch.object(tpu, "attend", side_effect=reference.attend) as kernel,
        jax.set_mesh(mesh if ambient else None),
    ):
        found = jax.jit(run)(*inputs)
    assert [x.shape for x in kernel.call_args.args[:2]] == [(1, 130, 2, 64), (1, 130, 1, 64)]
    np.testing.assert_allclose(found, expected, atol=1e-5)
