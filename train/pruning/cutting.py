"""Cuts a model's weights down to the units that are kept, on the host, one array at a time."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from flaxmodels.axes import weight_axes
from flaxmodels.configs import ModelConfig
from flaxmodels.errors import UserError
from flaxmodels.models import Model
from flaxmodels.models.heads import VocabularyHead
from flaxmodels.train.pruning.importance import Kept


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
        dtype, axes = weight.dtype, weight_axes(path, weight.shape)
        if weight.ndim > 1 and not any(axes):
            raise UserError(f"To prune {'/'.join(path)}, add it to flaxmodels.axes.WEIGHT_AXES.")
        for axis, kind in enumerate(axes):
            if kind in self.kept:
                kept = self.kept[kind]
                weight = weight.take(kept[layer if len(kept) > 1 else 0], axis)
            elif kind in ("rotary", "head_dim") and self.target.head_dim < weight.shape[axis]:
                weight = self._with_smaller_head(weight, axis, kind)
        if (factor := self._factor(path)) != 1:
            offset = self.target.norm_scale_offset if path[-1] == "scale" else 0
            weight = (weight.astype(np.float32) + offset) * factor - offset
        return weight.astype(dtype, copy=False)

    def _with_smaller_head(self, weight: np.ndarray, axis: int, kind: str) -> np.ndarray:
        size = weight.shape[axis]
        if kind == "rotary":
            # Pair i of the smaller head turns as fast as pair i × stride did, in both its halves.
            return weight.take(np.arange(0, size, size // self.target.head_dim), axis)
        projected = np.tensordot(weight.astype(np.float32), self.projection, (axis, 0))
        return np.moveaxis(projected, -1, axis)

    def _factor(self, path: Sequence[str]) -> float:
        """What keeps the kept units' outputs as they were, if the others' were zero."""
        source, target = self.model.config, self.target
        # A norm's mean square is now over fewer channels, and Gemma's embeddings are multiplied
        # by the root of their number.
        widening = (source.hidden_size / target.hidden_size) ** 0.5
        if path[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return self._score_factor(path[-2], widening)
        if path[-2] == "embed_tokens":
            return widening if target.scales_embeddings else 1
        is_tied = isinstance(self.model, VocabularyHead) and target.tie_word_embeddings
        table_has_grown = target.scales_embeddings and is_tied and path[-2] == "norm"
        return widening if path[-1] == "scale" and not table_has_grown else 1

    def _score_factor(self, module: str, widening: float) -> float:
        """Returns the factor of a module that makes queries or keys, which keeps the scores."""
        source, target = self.model.config, self.target
        rescaling = source.attention_scale / target.attention_scale
        if not target.has_qk_norm:
            return rescaling if module == "q_proj" else 1
        # A head's mean square is now over fewer channels. Its norm also has the other norms'
        # epsilon, which has grown by the square of `widening`, so its input must grow to match.
        head_widening = (source.head_dim / target.head_dim) ** 0.5
        if module in ("q_proj", "k_proj"):
            return widening / head_widening
        return head_widening * (rescaling if module == "q_norm" else 1)


def orthogonal_projection(size: int, smaller: int, rng: np.random.Generator) -> np.ndarray:
    return np.linalg.qr(rng.standard_normal((size, smaller)))[0].astype(np.float32)
