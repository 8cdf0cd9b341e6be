"""Quantized weights from a checkpoint: made as they are read, or stored that way."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flaxmodels import sharding
from flaxmodels.convert.copying import place, place_layers
from flaxmodels.convert.stored import (
    EMBEDDING,
    NO_HEAD,
    Mismatches,
    PlainWeights,
    Shapes,
    Shardings,
    flatten,
    input_axes,
    largest_first,
    tree_mismatches,
)
from flaxmodels.quantization import SCHEMES, Quantized
from flaxmodels.quantization.rounding import quantize_matrix

if TYPE_CHECKING:
    from flaxmodels.convert.orbax import OrbaxWeights

_FINAL_NORM = "model/norm/scale"


def is_quantizable(path: str) -> bool:
    """Returns whether `path` is quantized. A head's matrices are small and sensitive, so not."""
    return path.endswith("/embedding") or (path.startswith("model/") and path.endswith("/kernel"))


@dataclasses.dataclass
class QuantizingWeights:
    """Plain weights, whose matrices are quantized as they are read."""

    stored: PlainWeights
    scheme: str

    def mismatches(self, head: str, shapes: Shapes) -> Mismatches:
        return self.stored.mismatches(head, shapes)

    def read(
        self, head: str, shapes: Shapes, wanted: Shardings, dtype: str | None
    ) -> dict[str, Any]:
        plain = {path: wanted[path] for path in wanted if not is_quantizable(path)}
        params: dict[str, Any] = self.stored.read(head, shapes, plain, dtype)
        for path in largest_first(wanted.keys() - plain, shapes):
            matrices = self.stored.matrices(head, shapes, path)
            dtype = dtype or matrices[0].dtype
            like = abstract_matrix(self.scheme, path, shapes[path], dtype, wanted[path])
            layers = (quantize_matrix(matrix.read, like) for matrix in matrices)
            if like.shape == like.layer_shape:
                params[path] = jax.tree.map(lambda x, y: place(x, y.sharding), next(layers), like)
            else:
                params[path] = place_layers(layers, like)
        return params


def as_arrays(params: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens `params`, so that each array of a quantized matrix has a path of its own."""
    return {_path(keys): array for keys, array in jax.tree.leaves_with_path(dict(params))}


def _path(keys: jax.tree_util.KeyPath) -> str:
    return "/".join(sharding.path_names(keys))


@dataclasses.dataclass
class QuantizedWeights:
    """A folder that was saved `as_arrays`."""

    stored: "OrbaxWeights"
    scheme: str

    @classmethod
    def of(cls, stored: "OrbaxWeights") -> "QuantizedWeights | None":
        """Wraps `stored` if its weights are quantized, and otherwise returns None."""
        head = "" if "model" in stored.tree else NO_HEAD
        words = flatten(stored.tree, head).get(f"{EMBEDDING}/values")
        for name, scheme in SCHEMES.items():
            if getattr(words, "shape", ())[1:2] == (scheme.group // scheme.per_word,):
                return cls(stored, name)
        return None

    def mismatches(self, head: str, shapes: Shapes) -> Mismatches:
        found = flatten(self.stored.tree, head)
        faults = {}
        for path, like in self._matrices(head, shapes, dict.fromkeys(shapes), "float32").items():
            faults[path] = [
                f"{name} is missing, or is not {array.dtype} {list(array.shape)}"
                for name, array in as_arrays({path: like}).items()
                if not hasattr(x := found.pop(name, None), "shape")
                or (tuple(x.shape), x.dtype) != (array.shape, array.dtype)
            ]
        plain = tree_mismatches(
            found, {path: shapes[path] for path in shapes if path not in faults}
        )
        return Mismatches(plain.unknown, plain.faults | faults)

    def read(
        self, head: str, shapes: Shapes, wanted: Shardings, dtype: str | None
    ) -> dict[str, Any]:
        dtype = dtype or str(flatten(self.stored.tree, head)[_FINAL_NORM].dtype)
        matrices = self._matrices(head, shapes, wanted, dtype)
        plain = {path: wanted[path] for path in wanted if path not in matrices}

        def restore(keys: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
            return self.stored.read_array(head, _path(keys), like.sharding)

        params = jax.tree.map_with_path(restore, matrices)
        return params | self.stored.read(head, shapes, plain, dtype)

    def _matrices(
        self, head: str, shapes: Shapes, wanted: Shardings, dtype: str
    ) -> dict[str, Quantized]:
        found = flatten(self.stored.tree, head)
        return {
            path: abstract_matrix(self.scheme, path, shapes[path], dtype, wanted[path])
            for path in wanted
            if is_quantizable(path) and path not in found
        }


def abstract_matrix(
    scheme: str, path: str, shape: tuple[int, ...], dtype: DTypeLike, placed: Any = None
) -> Quantized:
    """Returns the abstract quantized form of `path`, on the mesh of any sharding `placed`."""
    like = Quantized.abstract(scheme, shape, input_axes(path, shape), jnp.dtype(dtype))
    if placed is None:
        return like
    module, name = path.split("/")[-2:]
    shardings = sharding.param_shardings({module: {name: like}}, placed.mesh)[module][name]
    return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), like, shardings)
