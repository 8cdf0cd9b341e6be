"""Weights that come from elsewhere: those that a run starts from, and those it never changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from flaxmodels.configs import ModelConfig, config_from_dict
from flaxmodels.configs.errors import UserError
from flaxmodels.convert.folders import CONFIG, open_folder
from flaxmodels.loading.accounting import head_name
from flaxmodels.loading.loader import load
from flaxmodels.models import Model, param_shapes
from flaxmodels.quantization.quantized import scheme_of
from flaxmodels.sharding import path_names


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A model that the loss reads and no update changes, and where its weights are."""

    source: str
    model: Model

    def shapes(self) -> Any:
        return self._map(jax.ShapeDtypeStruct.update, param_shapes(self.model))

    def held(self, weights: Any) -> Any:
        """The weights as a trained model gets its own, so that equal ones give equal results."""
        return self._map(lambda x, dtype: x.astype(dtype), weights)

    def _map(self, convert: Callable[..., Any], tree: Any) -> Any:
        def each(path: Any, leaf: Any) -> Any:
            is_kernel = path_names(path)[-1] == "kernel"
            return convert(leaf, dtype=jnp.dtype(self.model.dtype if is_kernel else jnp.float32))

        return jax.tree.map_with_path(each, tree)


def read_config(source: str) -> ModelConfig:
    return config_from_dict(open_folder(source).read_json(CONFIG))


def read_weights(source: str, model: Model, mesh: Mesh, seed: int) -> dict[str, Any]:
    """The model's weights, sharded and in their stored dtype. A head that is new is drawn."""
    config, own = model.config, read_config(source)
    # `load` must see the stored head and labels, to know which weights are to be drawn anew.
    stored = config.replace(architectures=own.architectures, id2label=dict(own.id2label))
    options: dict[str, Any] = {"config": stored, "id2label": dict(config.id2label)}
    params = load(source, head=head_name(model), mesh=mesh, seed=seed, **options).params
    if scheme_of(params):
        raise UserError(f"{source} is quantized. Training needs the weights that it was made from.")
    return dict(params)
