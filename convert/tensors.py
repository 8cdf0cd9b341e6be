"""PyTorch's named tensors: read from safetensors, pickles or memory, written as safetensors."""

import json
import math
import os
import weakref
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from flaxmodels.convert.copying import InMemory, Tensor, in_threads
from flaxmodels.errors import UserError
from flaxmodels.io.folders import Folder
from flaxmodels.io.writing import json_bytes

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
INDEX = ".index.json"
MAX_SHARD_BYTES = 5 * 10**9

_DTYPE_NAMES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}
# A safetensors file is the length of its header in so many bytes, the header, and the tensors.
_LENGTH_BYTES = 8


def from_state_dict(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Wraps the tensors of `state`: a PyTorch state dict, or arrays under PyTorch's names."""
    for name, value in state.items():
        if not (isinstance(name, str) and hasattr(value, "shape") and hasattr(value, "dtype")):
            raise UserError(
                f"A state dict maps names to tensors, but {name!r} holds a {type(value).__name__}."
            )
        if getattr(value, "is_meta", False):
            raise UserError(f"{name} is on PyTorch's meta device, so it has no values.")
    return {
        name: (_InTorch if hasattr(value, "detach") else InMemory)(name, value)
        for name, value in state.items()
    }


class _InTorch(InMemory):
    def read(self, start: int, stop: int) -> np.ndarray:
        import torch

        rows = self._array[start:stop].detach().cpu()
        if self.dtype == "bfloat16":  # NumPy has none of its own, so the bits go over.
            return rows.view(torch.int16).numpy().view(jnp.bfloat16)
        return rows.numpy()


def weight_files(folder: Folder) -> list[str]:
    """Returns the name of the weights file in `folder`, or those of its index and shards."""
    for name in (SAFETENSORS, PICKLE):
        if folder.has(name):
            return [name]
        if folder.has(index := name + INDEX):
            places = folder.read_json(index).get("weight_map")
            if not isinstance(places, dict) or {*map(type, places.values())} != {str}:
                raise folder.unreadable(index, "it has no weight_map from tensors to files")
            return [index, *sorted(set(places.values()))]
    raise UserError(
        f"{folder.label} has no weights: neither {SAFETENSORS} nor {PICKLE}, an index of shards "
        "or Orbax's params/_METADATA. Download or copy the checkpoint again."
    )


def from_folder(folder: Folder) -> dict[str, Tensor]:
    """Opens the tensors of a transformers `folder`, which are in one file or in shards."""
    first, *shards = weight_files(folder)
    read = read_safetensors if first.startswith(SAFETENSORS) else _read_pickle
    tensors: dict[str, Tensor] = {}
    places: dict[str, str] = {}
    for file in shards or [first]:
        for name, tensor in read(folder, file).items():
            if places.setdefault(name, file) != file:
                raise UserError(f"{name} is in both {places[name]} and {file} in {folder.label}.")
            tensors[name] = tensor
    return tensors


def read_safetensors(folder: Folder, name: str) -> dict[str, Tensor]:
    """Opens the file `name`. The library checks it, but cannot read into our own arrays."""
    path = folder.path(name)
    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as checked:
            keys = checked.keys()
    except safetensors.SafetensorError as error:
        raise folder.unreadable(name, str(error)) from error
    file = _OpenFile(path)
    length = int.from_bytes(os.pread(file.descriptor, _LENGTH_BYTES, 0), "little")
    header = json.loads(os.pread(file.descriptor, length, _LENGTH_BYTES))
    return {key: _InFile(key, header[key], file, _LENGTH_BYTES + length) for key in keys}


class _OpenFile:
    """Stays the same file for as long as it is used, even if another takes its name."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


class _InFile(Tensor):
    """Never mapped, since a model would then change or crash when its file is overwritten."""

    def __init__(self, name: str, entry: dict[str, Any], file: _OpenFile, start: int) -> None:
        super().__init__(name, entry["shape"], _DTYPE_NAMES.get(entry["dtype"], entry["dtype"]))
        self._file, self._offset = file, start + entry["data_offsets"][0]

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
        self.copy_to(rows, start)
        return rows

    def copy_to(self, out: np.ndarray, start: int) -> None:
        if out.dtype != self.dtype:
            return super().copy_to(out, start)
        raw, offset = out.view(np.uint8), start * math.prod(self.shape[1:]) * out.itemsize
        runs: list[Any] = [raw] if raw.flags.c_contiguous else list(raw)
        if os.preadv(self._file.descriptor, runs, self._offset + offset) != out.nbytes:
            raise UserError(f"{self._file.path} was cut short while it was read. Load it again.")
        return None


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
        raise folder.unreadable(name, "it is damaged, or holds more than weights") from error
    if not isinstance(state, Mapping):
        raise folder.unreadable(name, "it holds no state dict")
    return from_state_dict(state)


def write_safetensors(folder: Path, tensors: Iterable[tuple[str, Any]]) -> None:
    """Writes one file, or shards and their index.

    A tensor has a `shape` and a `dtype`, and becomes a NumPy array only while it is written.
    """
    contents: list[list[str]] = []
    shard: dict[str, Any] = {}
    total_bytes = shard_bytes = 0

    def flush() -> None:
        _write_shard(folder / f"{len(contents)}.shard", shard)
        contents.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + _size(tensor) > MAX_SHARD_BYTES:
            flush()
            shard_bytes = 0
        shard[name] = tensor
        shard_bytes += _size(tensor)
        total_bytes += _size(tensor)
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
    (folder / (SAFETENSORS + INDEX)).write_bytes(json_bytes(index))


def _write_shard(path: Path, tensors: Mapping[str, Any]) -> None:
    """The file that the library would write, which needs all of the tensors in memory at once."""
    entries: dict[str, Any] = {}
    end = 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
        tensor = tensors[name]
        span = [end, end := end + _size(tensor)]
        code = _DTYPE_CODES[tensor.dtype.name]
        entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":"))
    header = (text + " " * (-len(text) % _LENGTH_BYTES)).encode()
    start = path.write_bytes(len(header).to_bytes(_LENGTH_BYTES, "little") + header)

    def write(name: str) -> None:
        with path.open("r+b") as file:
            file.seek(start + entries[name]["data_offsets"][0])
            file.write(np.ascontiguousarray(tensors[name]).view(np.uint8).data)

    in_threads(write, entries)


def _size(tensor: Any) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
