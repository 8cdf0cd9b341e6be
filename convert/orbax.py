"""Our own tree in Orbax's standard format, which any Orbax program can restore."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from flaxmodels.convert.copying import InMemory, gather
from flaxmodels.convert.stored import (
    Matrix,
    Mismatches,
    Shapes,
    Shardings,
    check_fits,
    flatten,
    input_axes,
    largest_first,
    tree_mismatches,
    unflatten,
)
from flaxmodels.errors import UserError
from flaxmodels.io.folders import Folder


class OrbaxWeights:
    def __init__(self, folder: Folder) -> None:
        self._label, self._path = folder.label, epath.Path(folder.whole())
        self._handler = ocp.PyTreeCheckpointHandler()
        with self._explaining_damage():
            self._check_database()
            self.tree = dict(self._handler.metadata(self._path).tree)
            flatten(self.tree, "")  # Refuses keys that are not names.

    def mismatches(self, head: str, shapes: Shapes) -> Mismatches:
        return tree_mismatches(flatten(self.tree, head), shapes)

    def read(
        self, head: str, shapes: Shapes, wanted: Shardings, dtype: str | None
    ) -> dict[str, jax.Array]:
        # One at a time, since Orbax holds a host copy of everything that it is restoring.
        return {
            path: self.read_array(head, path, wanted[path], dtype)
            for path in largest_first(wanted, shapes)
        }

    def read_array(
        self, head: str, path: str, sharding: jax.sharding.Sharding | None, dtype: str | None = None
    ) -> jax.Array:
        """Restores the parameter `path` onto `sharding`, rounded to any `dtype`."""
        array = self._restore(head, path, sharding)
        if sharding is None:
            host = gather([InMemory(path, array)], range(len(array)), dtype or array.dtype)[0]
            return jax.device_put(host).block_until_ready()
        check_fits(path, array, dtype)
        return array.astype(dtype or array.dtype).block_until_ready()

    def matrices(self, head: str, shapes: Shapes, path: str) -> list[Matrix]:
        array, axes = self._restore(head, path, None), input_axes(path, shapes[path])
        layers = array[None]
        if not path.endswith("/embedding"):
            layers = array.reshape(
                math.prod(array.shape[: axes.start]), math.prod(array.shape[axes]), -1
            )
            layers = layers.swapaxes(1, 2)
        return [Matrix(x.dtype.name, lambda start, stop, x=x: x[start:stop]) for x in layers]  # type: ignore[misc]

    def _restore(self, head: str, path: str, sharding: jax.sharding.Sharding | None) -> Any:
        """One array, on its devices, or without a sharding on the host."""
        on_host = ocp.RestoreArgs(restore_type=np.ndarray)
        tree = unflatten(
            {path: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else on_host}, head
        )
        request = ocp.args.PyTreeRestore(tree, restore_args=tree, partial_restore=True)
        with self._explaining_damage():
            return jax.tree.leaves(self._handler.restore(self._path, args=request))[0]

    def _check_database(self) -> None:
        """Orbax opens all arrays at once, and each that fails late would print a traceback."""
        if any(self._path.glob("*ocdbt*")):
            spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{self._path}/"}}
            if not tensorstore.KvStore.open(spec).result().list().result():
                raise FileNotFoundError("manifest.ocdbt is missing")

    @contextlib.contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax wraps TensorStore's errors in this very type.
            reason = str(error.__cause__ or error).partition(" [")[0]
            raise UserError(
                f"Cannot read the weights in {self._label}: {reason.rstrip('.')}. Copy the whole "
                "folder again, or convert its source again."
            ) from error


def write_params(path: Path, params: Mapping[str, Any]) -> None:
    """Writes from this process alone, which must hold every array whole."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # By default Orbax holds a copy of every array, and a compressed copy of that.
    uncopied = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, multiprocessing_options=alone, type_handler_registry=uncopied
    )
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            # NumPy arrays record no devices, so that any machine restores them without a target.
            checkpointer.save(path, jax.tree.map(np.asarray, params))
    except ValueError as error:  # TensorStore raises this for a full disk.
        raise OSError(f"Cannot write the weights: {str(error).partition(' [')[0]}") from error
