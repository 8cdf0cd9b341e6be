"""Cuts a model's weights down to the units that are kept, on the host, one array at a time."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from flaxmodels.configs import Gemma2Config, ModelConfig
from flaxmodels.models import Model
from flaxmodels.models.heads import VocabularyHead
from flaxmodels.train.pruning.importance import Kept

# The kind of unit along each axis of a module's matrix. A bias has the last of these axes, and
# `rope` and `value` are the channels within a head.
_AXES: dict[str, tuple[str | None, ...]] = {
    "embed_tokens": (None, "hidden"),
    "q_proj": ("hidden", "heads", "rope"),
    "k_proj": ("hidden", "groups", "rope"),
    "v_proj": ("hidden", "groups", "value"),
    "o_proj": ("heads", "value", "hidden"),
    "gate_proj": ("hidden", "mlp"),
    "up_proj": ("hidden", "mlp"),
    "down_proj": ("mlp", "hidden"),
    "linear1": ("hidden", "head_mlp"),
    "linear2": ("head_mlp", "features"),
    "dense": ("hidden", "features"),
    "decoder": (None, "features"),
    "classifier": ("features", None),
}


@dataclasses.dataclass
class Cutter:
    """Maps the weights of `model` to those of `target`.

    Attributes:
        kept: the units to keep.
        projection: [head size, target's head size], with orthonormal columns.
    """

    model: Model
    target: ModelConfig
    kept: Kept
    projection: np.ndarray

    def __call__(self, path: Sequence[str], weight: np.ndarray) -> np.ndarray:
        """`path` starts with `model` for the transformer's weights, even without a head."""
        if "layers" in path:
            first = self.target.num_hidden_layers - len(weight)
            return np.stack([self._cut(path, each, n) for n, each in enumerate(weight, first)])
        return self._cut(path, weight, 0)

    def _cut(self, path: Sequence[str], weight: np.ndarray, layer: int) -> np.ndarray:
        dtype = weight.dtype
        for axis, kind in enumerate(_axes(path, weight.ndim)):
            if kind in self.kept:
                kept = self.kept[kind]
                weight = weight.take(kept[layer if len(kept) > 1 else 0], axis)
            elif kind and self.target.head_dim < weight.shape[axis]:
                weight = self._with_smaller_head(weight, axis, kind)
        if (factor := self._factor(path)) != 1:
            offset = path[-1] == "scale" and isinstance(self.target, Gemma2Config)
            weight = (weight.astype(np.float32) + offset) * factor - offset
        return weight.astype(dtype, copy=False)

    def _with_smaller_head(self, weight: np.ndarray, axis: int, kind: str) -> np.ndarray:
        size = weight.shape[axis]
        if kind == "rope":
            # Pair i of the smaller head turns as fast as pair i × stride did, in both its halves.
            return weight.take(np.arange(0, size, size // self.target.head_dim), axis)
        projected = np.tensordot(weight.astype(np.float32), self.projection, (axis, 0))
        return np.moveaxis(projected, -1, axis)

    def _factor(self, path: Sequence[str]) -> float:
        """What keeps the kept units' outputs as they were, if the others' were zero."""
        source, target = self.model.config, self.target
        if path[-2] == "q_proj":
            return source.attention_scale / target.attention_scale
        # A norm's mean square is now over fewer channels, and Gemma's embeddings are multiplied
        # by the root of their number.
        widening = (source.hidden_size / target.hidden_size) ** 0.5
        is_gemma = isinstance(target, Gemma2Config)
        if path[-2] == "embed_tokens":
            return widening if is_gemma else 1
        is_tied = isinstance(self.model, VocabularyHead) and target.tie_word_embeddings
        table_has_grown = is_gemma and is_tied and path[-2] == "norm"
        return widening if path[-1] == "scale" and not table_has_grown else 1


def orthogonal_projection(size: int, smaller: int, rng: np.random.Generator) -> np.ndarray:
    return np.linalg.qr(rng.standard_normal((size, smaller)))[0].astype(np.float32)


def _axes(path: Sequence[str], rank: int) -> Sequence[str | None]:
    *_, module, name = path
    if module.endswith("norm"):
        return ("features" if path[0] == "head" else "hidden",)
    return (None,) if (module, name) == ("decoder", "bias") else _AXES[module][-rank:]
