"""Objectives: how to build a batch, and its named loss terms."""

from collections.abc import Mapping

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.run import RunConfig
from flaxmodels.errors import check_choice
from flaxmodels.models import model_class
from flaxmodels.train.objectives.base import (
    Objective,
    SpecialTokens,
    TextObjective,
    with_layer_settings,
)
from flaxmodels.train.objectives.causal_lm import CausalLM
from flaxmodels.train.objectives.classify import Classify
from flaxmodels.train.objectives.dpo import DPO
from flaxmodels.train.objectives.embed import Embed
from flaxmodels.train.objectives.masked_lm import MaskedLM
from flaxmodels.train.objectives.ner import TagWords
from flaxmodels.train.objectives.qa import FindAnswers
from flaxmodels.train.objectives.records import RecordObjective
from flaxmodels.train.objectives.sft import SFT

__all__ = [
    "OBJECTIVES",
    "MaskedLM",
    "Objective",
    "RecordObjective",
    "SpecialTokens",
    "TextObjective",
    "make_objective",
    "objective_class",
]

# By their names in `objective.name`. A program may add its own.
OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedLM,
    "clm": CausalLM,
    "classify": Classify,
    "ner": TagWords,
    "qa": FindAnswers,
    "embed": Embed,
    "sft": SFT,
    "dpo": DPO,
}


def objective_class(config: RunConfig) -> type[Objective]:
    check_choice("objective.name", config.objective.name, OBJECTIVES)
    return OBJECTIVES[config.objective.name]


def make_objective(
    config: RunConfig,
    model_config: ModelConfig,
    special: SpecialTokens,
    files: Mapping[str, bytes] | None = None,
) -> Objective:
    kind = objective_class(config)
    module = model_class(model_config, kind.head)
    model = module(model_config, config.dtype, config.attention)
    model = with_layer_settings(model, config.remat, config.unroll)
    return kind.build(config, model, special, files or {})
