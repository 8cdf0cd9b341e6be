"""Writes trained weights as a folder that transformers loads."""

from collections.abc import Mapping

from etils import epath

from flaxmodels.loading.loaded_model import LoadedModel
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.objectives.base import Params, exported
from flaxmodels.train.prepare import GENERATION_CONFIG
from flaxmodels.train.step import TrainStep


def export(
    train_step: TrainStep,
    params: Params,
    tokenizer: Tokenizer,
    inherited: Mapping[str, bytes],
    folder: epath.Path,
) -> None:
    """`inherited` files came with the run's first weights. All hosts must call this."""
    objective = train_step.objective
    files = objective.export_files()
    if objective.head == "causal-lm" and GENERATION_CONFIG in inherited:
        files.setdefault(GENERATION_CONFIG, inherited[GENERATION_CONFIG])
    model = LoadedModel(objective.model, exported(params), tokenizer, files=files)
    model.save(folder, overwrite=True)
