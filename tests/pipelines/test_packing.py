import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxmodels.pipelines.packing import pack, slots


@settings(derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 9) | st.integers(1, 3000), max_size=60),
    batch_tokens=st.sampled_from([1, 100, 2048, 16384]),
    row_multiple=st.sampled_from([1, 3, 8]),
    whole_job=st.booleans(),
)
def test_every_text_is_packed_once_and_whole(lengths, batch_tokens, row_multiple, whole_job):
    texts = [[index] * length for index, length in enumerate(lengths)]
    seen = []
    for ids, segments, places in pack(texts, batch_tokens, row_multiple, whole_job):
        assert len(ids) % row_multiple == 0
        assert np.count_nonzero(segments) == sum(lengths[at.text] for at in places)
        assert places == sorted(places, key=lambda at: (at.row, at.start))
        for at in places:
            assert at.slot < slots(ids.shape[1])
            assert ids[at.row, segments[at.row] == at.slot + 1].tolist() == texts[at.text]
            seen.append(at.text)
    assert sorted(seen) == list(range(len(texts)))


@pytest.mark.parametrize(("typical", "spread", "padding"), [(90, 1, 0.02), (280, 0.05, 0.1)])
def test_one_shape_and_little_padding(typical, spread, padding):
    factors = np.random.default_rng(0).lognormal(0, spread, 1000)
    lengths = (typical * factors).clip(3, 2000).astype(int)
    batches = [batch.input_ids for batch in pack([[1] * n for n in lengths], 2048)]
    assert len({batch.shape for batch in batches}) == 1
    assert sum(batch.size for batch in batches) < (1 + padding) * lengths.sum()


@pytest.mark.parametrize(("length", "count"), [(1100, 3), (700, 40), (1500, 9), (1100, 100)])
def test_texts_that_fill_a_row_badly_get_one_shorter_shape(length, count):
    batches = [batch.input_ids for batch in pack([[1] * length] * count, 2048)]
    assert len({batch.shape for batch in batches}) == 1
    assert sum(batch.size for batch in batches) < 1.2 * length * count


def test_a_huge_batch_is_no_larger_than_its_texts():
    assert [batch.input_ids.shape for batch in pack([[1] * 9], 10**12)] == [(1, 16)]
