"""What is particular to splash attention. test_backends.py holds its results to the reference."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from flaxmodels.attention import reference
from flaxmodels.attention.api import checked_spec
from flaxmodels.ops import tpu
from tests.helpers import assert_close


@pytest.mark.parametrize("window", [(128, 128), (0, 0), (300, 0), (None, 0), (5, None), (127, 129)])
def test_the_quick_band_equals_splashs_own_in_every_block(window):
    shape = (1024, 896)
    ours, theirs = tpu._mask(shape, window), splash.LocalMask(shape, window, offset=0)
    for row, column in itertools.product(range(0, 1024, 128), range(0, 896, 128)):
        block = slice(row, row + 128), slice(column, column + 128)
        np.testing.assert_array_equal(ours[block], theirs[block])


@pytest.mark.parametrize(
    ("length", "window", "block"),
    [
        (32_768, (128, 128), 128),
        (32_768, (None, None), 512),
        (8192, (4095, 0), 512),
        (768, (None, None), 256),
        (513, (None, None), 128),
    ],
)
def test_blocks_suit_the_band_and_the_length(length, window, block):
    assert tpu.block_size(length, window) == block


@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [
        ("float32", {}, "bfloat16"),
        ("bfloat16", {"dropout_rate": 0.1, "dropout_rng": np.zeros(2, np.uint32)}, "dropout"),
        ("bfloat16", {"positions": np.zeros((1, 128))}, "positions"),
    ],
)
def test_what_splash_would_drop_is_refused(dtype, options, reason):
    x = jax.ShapeDtypeStruct((1, 128, 1, 128), jnp.dtype(dtype))
    assert reason in tpu.unsupported(x, x, checked_spec(x, x, **options))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="splash is interpreted on the CPU")
def test_a_real_query_whose_segment_has_no_key_yields_zeros():
    x = np.random.default_rng(0).standard_normal((1, 128, 1, 64), dtype=np.float32)
    ids = np.repeat([[1, 2]], 64, axis=1)
    spec = checked_spec(x, x, segment_ids=ids, key_segment_ids=ids % 2)
    output = tpu.attend(x, x, x, spec, interpret=True)
    assert not output[:, 64:].any()
    assert_close(output, reference.attend(x, x, x, spec))
