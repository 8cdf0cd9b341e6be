"""Our own tree in Orbax's standard format, which any Orbax program can restore."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from flaxmodels.configs.errors import UserError
from flaxmodels.convert.folders import Folder
from flaxmodels.convert.stored import (
    Matrix,
    Shapes,
    Shardings,
    Survey,
    check_fits,
    flatten,
    input_axes,
    survey_tree,
    unflatten,
)


class OrbaxWeights:
    def __init__(self, folder: Folder) -> None:
        self._label, self._path = folder.label, epath.Path(folder.whole())
        self._handler = ocp.PyTreeCheckpointHandler()
        with self._explaining_damage():
            self.tree = self._handler.metadata(self._path).tree

    def survey(self, head: str, shapes: Shapes) -> Survey:
        return survey_tree(flatten(self.tree, head), shapes)

    def read(
        self, head: str, shapes: Shapes, wanted: Shardings, dtype: str | None
    ) -> dict[str, jax.Array]:
        params = {}
        # One at a time, since Orbax holds a host copy of everything that it is restoring.
        for path in sorted(wanted, key=lambda path: -math.prod(shapes[path])):
            array = self.restore(head, path, wanted[path])
            check_fits(path, array, dtype)
            array = array.astype(dtype or array.dtype, copy=False)
            params[path] = jax.device_put(array).block_until_ready()
        return params

    def matrices(self, head: str, shapes: Shapes, path: str) -> list[Matrix]:
        array, axes = self.restore(head, path, None), input_axes(path, shapes[path])
        layers = array[None]
        if not path.endswith("/embedding"):
            layers = array.reshape(
                math.prod(array.shape[: axes.start]), math.prod(array.shape[axes]), -1
            )
            layers = layers.swapaxes(1, 2)
        return [Matrix(x.dtype.name, lambda start, stop, x=x: x[start:stop]) for x in layers]  # type: ignore[misc]

    def restore(self, head: str, path: str, sharding: jax.sharding.Sharding | None) -> Any:
        """One array, on its devices, or without a sharding on the host."""
        on_host = ocp.RestoreArgs(restore_type=np.ndarray)
        tree = unflatten(
            {path: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else on_host}, head
        )
        request = ocp.args.PyTreeRestore(tree, restore_args=tree, partial_restore=True)
        with self._explaining_damage():
            return jax.tree.leaves(self._handler.restore(self._path, args=request))[0]

    @contextlib.contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax wraps TensorStore's errors in this very type.
            reason = str(error.__cause__ or error).partition(" [")[0]
            raise UserError(f"Cannot read the weights in {self._label}: {reason}") from error


def write_params(path: Path, params: Mapping[str, Any]) -> None:
    """Writes from this process alone, which must hold every array whole."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    with ocp.StandardCheckpointer(multiprocessing_options=alone) as checkpointer:
        # NumPy arrays record no devices, so that any machine can restore them without a target.
        checkpointer.save(path, jax.tree.map(np.asarray, params))
