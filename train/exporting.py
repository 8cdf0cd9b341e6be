"""Writes trained weights as a folder that transformers loads, or an adapter that PEFT does."""

import os
from collections.abc import Mapping

import jax
from etils import epath

from flaxmodels.convert import peft
from flaxmodels.convert.folders import GENERATION_CONFIG, json_bytes, open_folder
from flaxmodels.convert.staging import staged_folder
from flaxmodels.loading.loaded_model import LoadedModel, to_host
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.cluster import on_primary
from flaxmodels.train.frozen import read_weights
from flaxmodels.train.objectives.base import Params, exported
from flaxmodels.train.prepare import read_files
from flaxmodels.train.run_folder import RunFolder
from flaxmodels.train.step import TrainStep


def export(train_step: TrainStep, params: Params, run: RunFolder) -> None:
    """All hosts must call this."""
    tokenizer, inherited = Tokenizer.load(run.model), read_files(os.fspath(run.model))
    config, objective, lora = train_step.config, train_step.objective, train_step.lora
    model, params, files = objective.model, exported(params), objective.export_files(tokenizer)
    if objective.head == "causal-lm" and GENERATION_CONFIG in inherited:
        files.setdefault(GENERATION_CONFIG, inherited[GENERATION_CONFIG])
    if lora and config.init and config.lora.export == "adapter":
        files |= lora.files(jax.tree.map(to_host, params), open_folder(config.init).label)
        files |= {**tokenizer.files(), peft.MODEL_CONFIG: json_bytes(model.config.to_dict())}
        return on_primary(lambda: _write(run.export, files))
    if lora and config.init:
        # Read again, since the frozen kernels are rounded to the run's dtype.
        base = read_weights(config.init, lora.base_model, train_step.mesh, config.seed)
        params = lora.merged(params, base)
    return LoadedModel(model, params, tokenizer, files=files).save(run.export, overwrite=True)


def _write(folder: epath.Path, files: Mapping[str, bytes]) -> None:
    with staged_folder(folder, files, overwrite=True):
        pass
