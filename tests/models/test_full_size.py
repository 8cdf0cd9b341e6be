"""UltraBERT-150M's published config and tensor names, with random weights, against transformers."""

import json

import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.models import HEADS
from tests.helpers import assert_close, torch_model

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "head",
    [pytest.param(head, marks=[] if head == "masked-lm" else pytest.mark.slow) for head in HEADS],
)
def test_the_published_150m_shape(head, shared):
    published = shared / "reference/configs/UltraBERT-150M/config.json"
    settings = json.loads(published.read_text())
    theirs = torch_model(settings, head, gain=0.55)
    names = {"head.decoder.weight": "cls.weight"}
    tensors = {
        names.get(name, name.replace("model.", "ultrabert.")): tensor
        for name, tensor in theirs.state_dict().items()
    }
    ours = fm.load(tensors, config=settings, head=head)
    assert head != "masked-lm" or (len(tensors), ours.num_parameters) == (221, 189_960_960)
    ids = np.random.default_rng(0).integers(0, 49_152, (1, 192))
    with torch.no_grad():
        assert_close(ours(ids)[0], theirs(torch.tensor(ids))[0])
