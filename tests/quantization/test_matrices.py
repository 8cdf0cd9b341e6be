"""One matrix: how near its quantized form is, and that every way to multiply by it agrees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxmodels.ops import cpu_matmul
from flaxmodels.ops.matmul import project
from flaxmodels.quantization import SCHEMES, Quantized
from flaxmodels.quantization.rounding import quantize_matrix
from tests.support.helpers import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")


def quantized(rows, scheme, is_table=False):
    shape, axes = (rows.shape, slice(1, 2)) if is_table else (rows.shape[::-1], slice(0, 1))
    like = Quantized.abstract(scheme, shape, axes, "float32")
    return quantize_matrix(lambda start, stop: rows[start:stop], like)


def unpacked(matrix):
    """[outputs, inputs] in float64, from the layout that docs/quantization.md gives."""
    from scipy.linalg import hadamard

    bits = SCHEMES[matrix.scheme].bits
    fields = matrix.values.view(np.uint32)[:, :, None] >> np.arange(0, 32, bits)[:, None]
    integers = (fields + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    turned = (integers * matrix.scales[:, None, None].astype(float)).reshape(-1, 64, len(fields.T))
    rows = np.concatenate(hadamard(64) / 8 @ turned)[: len(matrix.gains)].T * matrix.gains
    return rows if matrix.along is None else rows + np.outer(matrix.along, matrix.direction)


@jax.jit
def times(x, weights):
    return project(x, weights, jnp.float32, jnp.float32)


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), size=st.sampled_from([1e-6, 1.0, 1e4]))
def test_the_error_is_below_plain_roundings_despite_large_columns(scheme, seed, size):
    rng = np.random.default_rng(seed)
    columns = size * rng.lognormal(sigma=1.5, size=128)
    rows = (rng.standard_normal((70, 128)) * columns).astype(np.float32)
    bits, group = SCHEMES[scheme]
    groups = rows.reshape(-1, group)
    step = abs(groups).max(axis=1, keepdims=True) / (2 ** (bits - 1) - 1)
    plain = (np.round(groups / step) * step).reshape(rows.shape)

    def error(approximation):
        return np.mean(((approximation - rows) / columns) ** 2)

    ours = error(unpacked(quantized(rows, scheme)))
    assert ours < {8: 5e-5, 4: 9e-3}[bits]
    assert ours < error(plain) / 4


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("is_table", [False, True])
def test_products_of_few_and_many_rows_equal_the_unpacked_matrix(scheme, is_table, monkeypatch):
    monkeypatch.setattr("flaxmodels.quantization.rounding._WEIGHTS_AT_ONCE", 1)
    monkeypatch.setattr(cpu_matmul, "_WIDENED", 2**13)
    monkeypatch.setattr(cpu_matmul, "_IN_PLACE", 2**13)
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((150, 100), np.float32) + 1
    rows[3], rows[:, 7] = 0, 0
    matrix = quantized(rows, scheme, is_table)
    dense = unpacked(matrix)
    assert_close(dense, rows, {"int8": 0.01, "int4": 0.2}[scheme])
    for shape in [(3, 100), (2, 5, 100)]:
        x = rng.standard_normal(shape, np.float32)
        assert_close(times(x, matrix), x @ dense.T)
    if is_table:
        assert_close(dense @ matrix.direction, rows @ matrix.direction)
        found = jax.jit(Quantized.look_up)(matrix, np.array([[149, 0, 150, -1]]))
        assert_close(found[0, :2], dense[[149, 0]])
        assert np.isnan(found[0, 2:]).all()


def test_a_matrix_of_zeros_stays_zero():
    assert not unpacked(quantized(np.zeros((70, 128), np.float32), "int4", True)).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("rows", [1, 3, 9])
def test_thin_products_of_plain_weights_and_their_gradients(dtype, is_table, rows, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_WIDENED", 2**12)
    monkeypatch.setattr(cpu_matmul, "_IN_PLACE", 2**15)
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(s).astype(dtype) for s in [(rows, 64), (64, 1100)])

    def product(x):
        return project(x, kernel.T if is_table else kernel, dtype, jnp.float32, is_table=is_table)

    assert_close(jax.jit(product)(x), x.astype(float) @ kernel.astype(float))
    if dtype == "float32":
        gradient = jax.jit(jax.grad(lambda x: product(x).sum()))(x)
        assert_close(gradient, np.broadcast_to(kernel.sum(axis=1, dtype=float), x.shape))
