"""What generation needs of a model. `LoadedModel` has all of it, and builds on this package."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from jax.sharding import Mesh

from flaxmodels.configs import ModelConfig
from flaxmodels.errors import UserError
from flaxmodels.models import Model
from flaxmodels.models.params import Params
from flaxmodels.sharding import batch_shards
from flaxmodels.tokenizer import Tokenizer


class GenerativeModel(Protocol):
    """A module with its weights. `LoadedModel` describes the attributes."""

    model: Model
    params: Params
    tokenizer: Tokenizer | None
    mesh: Mesh | None
    files: Mapping[str, bytes]

    @property
    def config(self) -> ModelConfig: ...
    @property
    def head(self) -> str: ...
    def under_mesh(self) -> AbstractContextManager[Any]: ...


def check_can_generate(model: GenerativeModel, needs_text: bool) -> None:
    """Refuses a `model` that is not causal, or that lacks a tokenizer if `needs_text`."""
    if model.head != "causal-lm":
        name = type(model.model).__name__
        raise UserError(f"Generation needs a causal-lm head, but the model is a {name}.")
    if not model.config.is_causal:
        raise UserError("The model's attention is bidirectional, so it cannot generate.")
    if needs_text and model.tokenizer is None:
        raise UserError("The model has no tokenizer.json, so it cannot read or write text.")


def whole_shards(model: GenerativeModel, rows: int) -> int:
    """Returns the least batch size from `rows` up that the mesh of `model` can split."""
    return rows + -rows % (1 if model.mesh is None else batch_shards(model.mesh))
