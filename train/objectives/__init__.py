"""Objectives: how to build a batch, and its named loss terms."""

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.run import RunConfig
from flaxmodels.models import model_class
from flaxmodels.train.objectives.base import Objective, SpecialTokens
from flaxmodels.train.objectives.masked_lm import MaskedLM

__all__ = ["MODEL_HEADS", "MaskedLM", "Objective", "SpecialTokens", "make_objective"]

# The head that each objective trains.
MODEL_HEADS = {"mlm": "masked-lm"}


def make_objective(
    config: RunConfig, model_config: ModelConfig, special: SpecialTokens
) -> Objective:
    module = model_class(model_config, MODEL_HEADS[config.objective.name])
    remat = None if config.remat == "none" else config.remat
    model = module(model_config, config.dtype, config.attention, remat, config.unroll)
    return MaskedLM(config.objective, model, special)
