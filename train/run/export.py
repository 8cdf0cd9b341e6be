"""Writes trained weights as a folder that transformers loads, or an adapter that PEFT does."""

import os
from collections.abc import Mapping

import jax
from etils import epath

from flaxmodels.convert import peft
from flaxmodels.io.folders import open_folder
from flaxmodels.io.layout import CONFIG
from flaxmodels.io.paths import absolute
from flaxmodels.io.writing import json_bytes, staged_folder
from flaxmodels.loading.loaded_model import LoadedModel, to_host
from flaxmodels.loading.loader import usage_files
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.cluster import on_primary
from flaxmodels.train.objectives.base import BASE, Params, exported
from flaxmodels.train.run.checkpoints import CheckpointMetadata, checksum
from flaxmodels.train.run.folder import RunFolder
from flaxmodels.train.step import TrainStep


def export(
    train_step: TrainStep, params: Params, run: RunFolder, metadata: CheckpointMetadata
) -> None:
    """Writes the `params` that `train_step` has trained into `run`. All hosts must call this.

    `metadata` holds the checksum that LoRA's base must still have.
    """
    config, model, lora = train_step.config, train_step.objective.model, train_step.lora
    params, tokenizer = exported(params), Tokenizer.load(run.model)
    files = usage_files(open_folder(run.model))
    if lora:
        base = train_step.frozen_models[BASE]
        if config.lora.export == "adapter":
            # From another directory, a relative path would be taken for a hub id.
            folder = open_folder(base.source, revision=base.commit)
            name = base.source if base.commit else os.fspath(absolute(folder.label))
            is_multimodal = folder.read_json(CONFIG)["model_type"] == model.config.multimodal_type
            files |= lora.files(jax.tree.map(to_host, params), name, base.commit, is_multimodal)
            files |= {**tokenizer.files(), peft.MODEL_CONFIG: json_bytes(model.config.to_dict())}
            return on_primary(lambda: _write(run.export, files))
        # Read again, since the frozen kernels are rounded to the run's dtype.
        weights = base.read(train_step.mesh, config.seed)
        if int(checksum(base.held(weights))) != metadata.frozen[BASE]:
            raise base.changed(BASE)
        params = lora.merged(params, weights)
    return LoadedModel(model, params, tokenizer, files=files).save(run.export, overwrite=True)


def _write(folder: epath.Path, files: Mapping[str, bytes]) -> None:
    with staged_folder(folder, files, overwrite=True):
        pass
