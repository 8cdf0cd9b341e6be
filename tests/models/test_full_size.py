"""UltraBERT-150M's published config and tensor names, with random weights, against transformers."""

import json

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.configs import config_from_dict
from flaxmodels.models import UltrabertModel, param_shapes
from tests.support.helpers import ENCODER_HEADS, assert_close, torch_model


@pytest.fixture
def settings(shared):
    return json.loads((shared / "reference/configs/UltraBERT-150M/config.json").read_text())


def test_32768_tokens_need_under_3_gb_of_arrays(settings):
    """That leaves 1 GB of 4 for the process itself."""
    model = UltrabertModel(config_from_dict(settings))
    ids = jax.ShapeDtypeStruct((1, 32_768), np.int32)
    lowered = jax.jit(model.apply).lower({"params": param_shapes(model)}, ids, ids)
    memory = lowered.compile().memory_analysis()
    kinds = "argument", "output", "temp"
    assert sum(getattr(memory, f"{kind}_size_in_bytes") for kind in kinds) < 3e9


@pytest.mark.parametrize(
    "head",
    [
        pytest.param(head, marks=[] if head == "masked-lm" else pytest.mark.slow)
        for head in ENCODER_HEADS
    ],
)
def test_the_published_150m_shape(head, settings):
    torch = pytest.importorskip("torch")
    theirs = torch_model(settings, head, gain=0.55)
    settings["architectures"] = theirs.config.architectures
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
