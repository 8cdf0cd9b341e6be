"""From a checkpoint to a model that is ready to run, and back."""

from flaxmodels.loading.loaded_model import LoadedModel
from flaxmodels.loading.loader import convert_checkpoint, load

__all__ = ["LoadedModel", "convert_checkpoint", "load"]
