"""The model that a name stands for, where only its shape is needed."""

import os

from flaxmodels.configs import ModelConfig, config_from_dict
from flaxmodels.configs.run_files import load_run_config, presets
from flaxmodels.convert.folders import as_path, open_folder
from flaxmodels.train.frozen import read_config


def described_config(source: str | os.PathLike[str]) -> ModelConfig:
    """The model of a checkpoint, a config.json, a run's YAML file or a preset."""
    from flaxmodels.train.step import model_config  # The step imports objectives, which use this.

    path = as_path(source)
    if path.suffix.lower() == ".json" and path.exists():
        return config_from_dict(open_folder(path.parent).read_json(path.name))
    if not path.is_dir() and (path.exists() or os.fspath(source).lower() in presets()):
        return model_config(load_run_config(source))
    return read_config(os.fspath(source))
