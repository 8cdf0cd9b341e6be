"""An objective from outside the library has keys of its own."""

import dataclasses

import pytest

from flaxmodels.configs import objectives as objective_configs
from flaxmodels.configs.fields import Positive
from flaxmodels.configs.objectives import MaskedLMConfig
from flaxmodels.configs.run_files import load_run_config
from flaxmodels.errors import UserError
from flaxmodels.train import train
from flaxmodels.train.objectives import OBJECTIVES, MaskedLM
from tests.train import tiny


@dataclasses.dataclass(frozen=True)
class ScaledConfig(MaskedLMConfig):
    scale: Positive = 1.0


class Scaled(MaskedLM):
    settings_class = ScaledConfig

    def __init__(self, settings, model, special):
        super().__init__(settings, model, special)
        self.coefficients = {self.first_term: settings.scale}


OWN = {"objective.name": "scaled", "objective.mask_ratios": [0.2]}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "scaled", Scaled)


def test_the_command_and_the_objectives_agree_on_their_settings():
    built_in = {name: kind.settings_class for name, kind in OBJECTIVES.items() if kind != Scaled}
    assert built_in == objective_configs._BUILT_IN


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.scale": 0}, "objective.scale = 0: Input should be greater than 0"),
        ({"objective.scael": 2}, "no setting objective.scael. Did you mean scale"),
        ({"objective.beta": 2}, "objective.beta is a setting of dpo, not scaled"),
        ({"objective.name": "mlm", "objective.scale": 2}, "no setting objective.scale"),
        ({"objective.name": "later"}, "mask_ratios is a setting of mlm, not later"),
    ],
)
def test_its_keys_are_checked_like_ours(settings, message):
    with pytest.raises(UserError, match=message):
        tiny.tiny_config(OWN | settings)


@pytest.mark.usefixtures("quick_compile")
def test_its_keys_reach_the_loss_and_are_stored(tmp_path, corpus_file):
    run = {"out": tmp_path, "data.train": corpus_file, "steps": 1, "objective.scale": "3"}
    config = tiny.tiny_config(OWN | run)
    line = train(config).metrics
    assert line["loss"] == pytest.approx(3 * line["loss_mask_20"])
    assert load_run_config(tmp_path / "config.yaml") == config
    with pytest.raises(UserError, match=r"objective\.scale \(saved 3\.0, now 2\.0\)"):
        train(config, ["objective.scale=2"])
