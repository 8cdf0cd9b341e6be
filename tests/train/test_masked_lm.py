import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaxmodels.configs.run import ObjectiveConfig
from flaxmodels.sharding import make_mesh
from flaxmodels.train.data.rows import Row
from flaxmodels.train.objectives import MaskedLM, SpecialTokens, vocabulary_loss
from flaxmodels.train.step import TrainStep
from tests.support.helpers import VOCAB_SIZE, tiny_model
from tests.train.tiny import tiny_config

pytestmark = pytest.mark.usefixtures("quick_compile")

SPECIAL = SpecialTokens(bos_id=0, mask_id=1, ids=(0, 1, 2))


@pytest.fixture(scope="module")
def model():
    return tiny_model("ultrabert", num_hidden_layers=1)[0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    ratios=st.sets(st.sampled_from([0.01, 0.05, 0.15, 0.3, 0.5, 1.0]), min_size=1, max_size=3),
    shares=st.tuples(*[st.integers(1, 5)] * 3),
    rows=st.integers(1, 12),
    first=st.integers(0, 10**12),
    length=st.integers(2, 70),
    full=st.booleans(),
)
def test_every_target_has_a_slot_and_is_an_ordinary_token(
    model, ratios, shares, rows, first, length, full
):
    objective = MaskedLM(
        ObjectiveConfig("mlm", tuple(sorted(ratios)), shares[: len(ratios)]), model, SPECIAL
    )
    rng = np.random.default_rng(first)
    ids = rng.integers(3 if full else 0, VOCAB_SIZE, (rows, length), dtype=np.int32)
    real = np.int32(np.arange(length) < (length if full else rng.integers(length, size=(rows, 1))))
    real = np.broadcast_to(real, ids.shape)
    batch = objective.collate(
        [objective.example(Row(ids[n], real[n]), first + n, rng) for n in range(rows)]
    )
    restored = batch["input_ids"].flatten()
    for term in objective.coefficients:
        positions, labels = batch[f"positions/{term}"][0], batch[f"labels/{term}"][0]
        assert positions.max() < rows * length
        positions, labels = positions[labels != -100], labels[labels != -100]
        assert (restored[positions] == SPECIAL.mask_id).all()
        assert real.flatten()[positions].all() and (labels > 2).all()
        restored[positions] = labels
    np.testing.assert_array_equal(restored, ids.flatten())


def test_every_fifth_row_of_the_stream_is_half_masked(model):
    objective = MaskedLM(ObjectiveConfig(), model, SPECIAL)
    row = Row(np.full(30, 5, np.int32), np.ones(30, np.int32))
    examples = [objective.example(row, n, np.random.default_rng(n)) for n in range(5000)]
    assert [each.term for each in examples] == (["mask_5"] * 4 + ["mask_50"]) * 1000
    assert {len(each.labels) for each in examples[4::5]} == {15}
    low = [each.positions for each in examples if each.term == "mask_5"]
    assert np.mean([len(each) for each in low]) == pytest.approx(1.5, abs=0.03)
    assert np.bincount(np.concatenate(low)).min() > 150, "Every place is masked alike."


def test_the_step_holds_one_chunk_of_logits_and_computes_it_once():
    sizes = {"model.vocab_size": 50_001, "batch_size": 40, "data.length": 2048}
    step = TrainStep(tiny_config(sizes), make_mesh(devices=jax.devices()[:1]))
    text = step.lower().as_text()
    shapes = re.findall(r"tensor<((?:\d+x)*50001x(?:\d+x)*)", text)
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)
    assert largest < 1.01 * vocabulary_loss.CHUNK_LOGITS < 0.05 * 40 * 2048 * 50_001
    assert len(re.findall(r"dot_general.*50001", text)) == 2 * 3, "Three matmuls for each head."
