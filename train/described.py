"""The model that a name stands for, where only its shape is needed."""

import os

from flaxmodels.configs import ModelConfig, config_from_dict
from flaxmodels.configs.run import REQUIRED, RunConfig
from flaxmodels.configs.run_files import load_run_config, presets
from flaxmodels.convert.folders import as_path, open_folder
from flaxmodels.train.frozen import read_config


def described_config(source: str | os.PathLike[str]) -> ModelConfig:
    """The model of a checkpoint, a config.json, a run's YAML file or a preset."""
    path = as_path(source)
    if path.suffix.lower() == ".json" and path.exists():
        return config_from_dict(open_folder(path.parent).read_json(path.name))
    if not path.is_dir() and (path.exists() or os.fspath(source).lower() in presets()):
        return run_model_config(load_run_config(source))
    return read_config(os.fspath(source))


def run_model_config(config: RunConfig) -> ModelConfig:
    """The model that a run would train. A start that is still to be named counts as none."""
    # These import the objectives, which import this module.
    from flaxmodels.train.start import branch_start
    from flaxmodels.train.step import model_config

    branch = branch_start(config) if config.branch != REQUIRED else None
    origin = os.fspath(branch.run.model) if branch else config.init
    return model_config(config, read_config(origin) if origin and origin != REQUIRED else None)
