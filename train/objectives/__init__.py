"""Objectives: how to build a batch, and its named loss terms."""

from collections.abc import Mapping

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.objectives import REGISTERED, ObjectiveConfig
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
from flaxmodels.train.objectives.embed import EmbedTexts
from flaxmodels.train.objectives.masked_lm import MaskedLM
from flaxmodels.train.objectives.ner import TagWords
from flaxmodels.train.objectives.qa import FindAnswers
from flaxmodels.train.objectives.records import RecordObjective
from flaxmodels.train.objectives.sft import SFT

__all__ = [
    "OBJECTIVES",
    "MaskedLM",
    "Objective",
    "ObjectiveConfig",
    "RecordObjective",
    "SpecialTokens",
    "TextObjective",
    "make_objective",
    "objective_class",
]

# By their names in `objective.name`. A program may add its own.
OBJECTIVES: dict[str, type[Objective]] = REGISTERED
OBJECTIVES |= {
    "mlm": MaskedLM,
    "clm": CausalLM,
    "classify": Classify,
    "ner": TagWords,
    "qa": FindAnswers,
    "embed": EmbedTexts,
    "sft": SFT,
    "dpo": DPO,
}


def objective_class(config: RunConfig) -> type[Objective]:
    """Returns the class that the `objective.name` of `config` stands for."""
    check_choice("objective.name", config.objective.name, OBJECTIVES)
    return OBJECTIVES[config.objective.name]


def make_objective(
    config: RunConfig,
    model_config: ModelConfig,
    special: SpecialTokens,
    files: Mapping[str, bytes] | None = None,
    teacher: ModelConfig | None = None,
) -> Objective:
    """Builds a run's objective, on a new module of the class that it trains.

    Args:
        config: the run's settings.
        model_config: the config of the model to train.
        special: the tokenizer's special ids, for an objective that learns from a token stream.
        files: what came with the first weights, as `LoadedModel.files`.
        teacher: the config of `objective.teacher`, in place of the one that it has now.
    """
    kind = objective_class(config)
    module = model_class(model_config, kind.head)
    model = module(model_config, config.dtype, config.attention)
    model = with_layer_settings(model, config.remat, config.unroll)
    taught = {"teacher": teacher} if teacher else {}
    return kind.build(config, model, special, files or {}, **taught)
