import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxmodels.errors import UserError
from flaxmodels.layers.segments import count_segments, number_segments, pool, segment_positions

pytestmark = pytest.mark.usefixtures("quick_compile")

HIDDEN = np.array([10.0, 20, 40, 80, 160])[None, :, None]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ([0, 0, 1, 1, 1], {"cls": 40, "last": 160, "mean": 280 / 3, "max": 160}),
        ([1, 1, 1, 0, 0], {"cls": 10, "last": 40, "mean": 70 / 3, "max": 40}),
        ([0, 0, 0, 0, 0], {"cls": 0, "last": 0, "mean": 0, "max": 0}),
    ],
)
def test_pooling_reads_real_tokens(mask, expected):
    found = {mode: pool(HIDDEN, mode, np.array([mask])).item() for mode in expected}
    assert found == pytest.approx(expected)


@jax.jit
def mismatches(ids):
    hidden = np.arange(12.0)[None, :, None]
    means = pool(hidden, "mean", None, ids, 12)
    return number_segments(None, ids)[0], segment_positions(ids)[0], means[0, :, 0]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 0, 1, 2, 900]), min_size=12, max_size=12))
def test_a_text_is_a_run_of_one_id_that_padding_may_interrupt(ids):
    real = [index for index in range(12) if ids[index]]
    texts = [list(run) for _, run in itertools.groupby(real, ids.__getitem__)]
    numbers, positions, means = map(np.asarray, mismatches(np.array([ids])))
    assert count_segments([ids]) == max(len(texts), 1)
    assert np.flatnonzero(numbers).tolist() == real
    for slot, text in enumerate(texts):
        assert set(numbers[text]) == {slot + 1}
        assert positions[text].tolist() == [index - text[0] for index in text]
        assert means[slot] == pytest.approx(np.mean(text))
    assert not means[len(texts) :].any()


def test_no_text_is_dropped_for_want_of_a_slot():
    ids = np.array([[1, 1, 2, 3, 0]])
    assert pool(HIDDEN, "cls", None, ids).ravel().tolist() == [10, 40, 80]
    with pytest.raises(UserError, match="a row holds 3 texts"):
        pool(HIDDEN, "cls", None, ids, 2)
    with pytest.raises(UserError, match="needs num_segments"):
        jax.jit(lambda ids: pool(HIDDEN, "cls", None, ids))(ids)
