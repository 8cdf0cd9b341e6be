"""PyTorch's named tensors: read from safetensors, pickles or memory, written as safetensors."""

import dataclasses
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from flaxmodels.configs.errors import UserError
from flaxmodels.convert.folders import CONFIG, Folder, json_bytes

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
MAX_SHARD_BYTES = 5 * 10**9

_INDEX = ".index.json"
_DTYPE_NAMES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Tensor(NamedTuple):
    """A stored tensor, not yet read. `rows` is anything that slices as the tensor does."""

    shape: tuple[int, ...]
    dtype: str
    rows: Any

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, as an array that shares its memory with nothing."""
        rows = self.rows[start:stop]
        if isinstance(rows, np.ndarray) and not isinstance(self.rows, np.ndarray):
            return rows
        if hasattr(rows, "detach"):
            import torch

            rows = rows.detach().cpu()
            if self.dtype == "bfloat16":  # NumPy has none of its own, so the bits go over.
                rows = rows.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return np.asarray(rows).copy()


def from_state_dict(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of a PyTorch state dict, or of a dict of arrays under PyTorch's names."""
    for name, value in state.items():
        if not isinstance(name, str) or not hasattr(value, "shape"):
            raise UserError(
                f"A state dict maps names to tensors, but {name!r} holds a {type(value).__name__}."
            )
    return {
        name: Tensor(tuple(value.shape), str(value.dtype).removeprefix("torch."), value)
        for name, value in state.items()
    }


def from_folder(folder: Folder) -> dict[str, Tensor]:
    """The tensors of a transformers folder, in one file or in shards."""
    for name, read in ((SAFETENSORS, read_safetensors), (PICKLE, _read_pickle)):
        if folder.has(name):
            return read(folder, name)
        if folder.has(name + _INDEX):
            shards = {shard: read(folder, shard) for shard in _shard_names(folder, name + _INDEX)}
            return _joined(shards)
    raise UserError(f"{folder.label} has no {SAFETENSORS}, {PICKLE} or index of shards.")


def _shard_names(folder: Folder, index: str) -> list[str]:
    places = folder.read_json(index).get("weight_map")
    if not isinstance(places, dict) or {*map(type, places.values())} != {str}:
        raise UserError(f"{index} in {folder.label} has no weight_map from tensors to files.")
    return sorted(set(places.values()))


def _joined(shards: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    places: dict[str, str] = {}
    for shard, tensors in shards.items():
        for name in tensors:
            if places.setdefault(name, shard) != shard:
                raise UserError(f"{name} is in both {places[name]} and {shard}.")
    return {name: shards[shard][name] for name, shard in places.items()}


def read_safetensors(folder: Folder, name: str) -> dict[str, Tensor]:
    try:
        # A mapped file would stay in memory beside the arrays that are read from it.
        file = safetensors.safe_open(folder.path(name), "numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise _unreadable(folder, name, str(error)) from error
    path, tensors = folder.path(name), {}
    for key in file.keys():  # noqa: SIM118
        whole = file.get_slice(key)
        dtype = _DTYPE_NAMES.get(whole.get_dtype(), whole.get_dtype())
        tensors[key] = Tensor(tuple(whole.get_shape()), dtype, _Rows(path, key, whole))
    return tensors


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Slicing an unmapped tensor reads all of it, so a part comes from a short-lived map."""

    path: Path
    key: str
    whole: Any

    def __getitem__(self, rows: slice) -> np.ndarray:
        if rows.stop - rows.start == self.whole.get_shape()[0]:
            return self.whole[rows]
        with safetensors.safe_open(self.path, "numpy") as file:
            return file.get_slice(self.key)[rows]


def _read_pickle(folder: Folder, name: str) -> dict[str, Tensor]:
    advice = f"{name} is a pickle. Reading it safely needs torch 2.6 or later: install it."
    try:
        import torch
    except ImportError as error:
        raise UserError(advice) from error
    if torch.__version__ < "2.6":  # Before it, a file could run code despite `weights_only`.
        raise UserError(advice)
    path = folder.path(name)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Foreign bytes fail in whatever way their opcodes lead to.
        raise _unreadable(folder, name, "it is damaged, or holds more than weights") from error
    if not isinstance(state, Mapping):
        raise _unreadable(folder, name, "it holds no state dict")
    return from_state_dict(state)


def _unreadable(folder: Folder, name: str, reason: str) -> UserError:
    with folder.path(name).open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            reason = "it is a Git LFS pointer; run `git lfs pull`"
    return UserError(f"Cannot read {name} in {folder.label}: {reason}.")


def write_safetensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes one file, or shards and their index. One shard is in memory at a time."""
    contents: list[list[str]] = []
    shard: dict[str, np.ndarray] = {}
    total_bytes = shard_bytes = 0

    def flush() -> None:
        path = folder / f"{len(contents)}.shard"
        try:
            safetensors.numpy.save_file(shard, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write the weights: {error}") from error
        shutil.copymode(folder / CONFIG, path)  # The library makes its files private.
        contents.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > MAX_SHARD_BYTES:
            flush()
            shard_bytes = 0
        shard[name] = tensor
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    if len(contents) == 1:
        (folder / "0.shard").rename(folder / SAFETENSORS)
        return
    places: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / f"{number}.shard").rename(folder / file)
        places |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(places.items()))}
    (folder / (SAFETENSORS + _INDEX)).write_bytes(json_bytes(index))
