"""The family that docs/changing-a-model.md adds is a whole one."""

from unittest import mock

import pytest

import flaxmodels as fm
from flaxmodels.models import families
from tests.support.checkpoints import assert_same_params
from tests.support.helpers import tiny_settings, torch_model
from tests.test_docs import ROOT, examples


@pytest.fixture
def mistral():
    (code,) = (x.code for x in examples(ROOT / "docs/changing-a-model.md") if "Mistral" in x.code)
    with (
        mock.patch.dict(families.FAMILIES),
        mock.patch.dict(families.TABLES),
        mock.patch.dict(families._CLASSES),
    ):
        exec(code, {"__name__": "__main__"})
        yield


def test_the_documented_family_matches_transformers_and_is_saved(mistral, quick_compile, tmp_path):
    settings = tiny_settings("llama", model_type="mistral", sliding_window=5)
    (theirs := torch_model(settings, "causal-lm")).save_pretrained(tmp_path / "in")
    assert fm.verify(tmp_path / "in", length=16, mesh=None)
    (model := fm.load(tmp_path / "in")).save(tmp_path / "out")
    again = type(theirs).from_pretrained(tmp_path / "out")
    assert again.config.sliding_window == 5
    assert_same_params(fm.load(again.state_dict(), config=again.config), model)


def test_a_family_needs_its_transformer_and_its_names():
    with pytest.raises(fm.UserError, match="has a Model"):
        families.register_family(fm.LlamaConfig, fm.LlamaForCausalLM)
    with pytest.raises(fm.UserError, match="NameTable for other"):
        families.register_family(mock.Mock(model_type="other"), fm.LlamaModel)
