"""Token stores: Megatron's .bin/.idx, which we also write, and datatrove's .ds/.ds.index."""

import abc
import array
import functools
import os
import shutil
import struct
import tempfile
from collections.abc import Iterable
from typing import IO, Any, ClassVar

import numpy as np
from etils import epath

from flaxmodels.errors import UserError
from flaxmodels.io.reading import RangedFile
from flaxmodels.io.writing import replacing

_REMAKE = "Restore the store, or tokenize its text again."
# Magic, version, dtype code, sequences, documents + 1. Then each sequence's length (int32), each
# sequence's byte offset (int64), and the first sequence of each document (int64).
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 1 << 16


class TokenStore(abc.ABC):
    """Documents laid end to end in a file of token ids, with an index of where each starts."""

    suffixes: ClassVar[tuple[str, str]]
    dtype: np.dtype[Any]
    documents: int

    def __init__(self, stem: str) -> None:
        self._tokens, self._index = (
            RangedFile(epath.Path(stem + end), _REMAKE) for end in self.suffixes
        )
        self.name = self._tokens.name

    def __len__(self) -> int:
        return self._tokens.size // self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the token ids from `start` up to `stop`."""
        width = self.dtype.itemsize
        return np.frombuffer(self._tokens.read(start * width, (stop - start) * width), self.dtype)

    def starts(self, first: int, last: int) -> np.ndarray:
        """Returns where documents `first` to `last` start. One past the last is the end."""
        starts = self._starts(first, last)
        self._check_rising(starts, len(self))
        if (first == 0 and starts[0] != 0) or (last == self.documents and starts[-1] != len(self)):
            raise self.damaged()
        return starts

    @abc.abstractmethod
    def _starts(self, first: int, last: int) -> np.ndarray:
        """`starts`, as the index has them."""

    def _check_rising(self, places: np.ndarray, end: int) -> None:
        if places[0] < 0 or places[-1] > end or (places[1:] < places[:-1]).any():
            raise self.damaged()

    def _integers(self, offset: int, first: int, count: int) -> np.ndarray:
        return np.frombuffer(self._index.read(offset + 8 * first, 8 * count), "<i8")

    def damaged(self) -> UserError:
        """Returns the error for an index that does not match its tokens."""
        return UserError(f"{self.name} does not match its index: one of them is damaged. {_REMAKE}")


class MegatronStore(TokenStore):
    """The index holds each sequence's length and offset, and each document's first sequence."""

    suffixes = (".bin", ".idx")

    def __init__(self, stem: str) -> None:
        super().__init__(stem)
        magic, version, code, sequences, bounds = _HEADER.unpack(self._index.read(0, _HEADER.size))
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            raise UserError(f"{self._index.name} is not a Megatron index of tokens, version 1.")
        self.dtype = np.dtype(_DTYPES[code])
        self._sequences, self.documents = sequences, bounds - 1
        self._offsets_at = _HEADER.size + 4 * sequences
        self._firsts_at = self._offsets_at + 8 * sequences
        if not bounds or self._index.size < self._firsts_at + 8 * bounds:
            raise self.damaged()
        end = 0
        if sequences:
            (length,) = struct.unpack("<i", self._index.read(self._offsets_at - 4, 4))
            end = int(self._sequence_starts(sequences - 1, sequences - 1)[0]) + length
        if end * self.dtype.itemsize != self._tokens.size:
            raise self.damaged()

    def _starts(self, first: int, last: int) -> np.ndarray:
        if self.documents == self._sequences:
            return self._sequence_starts(first, last)
        firsts = self._integers(self._firsts_at, first, last - first + 1)
        self._check_rising(firsts, self._sequences)
        return self._sequence_starts(int(firsts[0]), int(firsts[-1]))[firsts - firsts[0]]

    def _sequence_starts(self, first: int, last: int) -> np.ndarray:
        count = min(last + 1, self._sequences) - first
        starts = self._integers(self._offsets_at, first, count) // self.dtype.itemsize
        return np.append(starts, len(self)) if last == self._sequences else starts


class DatatroveStore(TokenStore):
    """The index holds each document's end, and so tells how wide a token is."""

    suffixes = (".ds", ".ds.index")

    def __init__(self, stem: str) -> None:
        super().__init__(stem)
        self.documents = self._index.size // 8
        count = int(self._starts(self.documents, self.documents)[0])
        if self._tokens.size not in (2 * count, 4 * count):
            raise self.damaged()
        self.dtype = np.dtype("<u2" if self._tokens.size == 2 * count else "<u4")

    def _starts(self, first: int, last: int) -> np.ndarray:
        if first == 0:
            return np.append(0, self._integers(0, 0, last))
        return self._integers(0, first - 1, last - first + 1)


def token_file(path: epath.Path) -> epath.Path | None:
    """Returns the file of tokens in the store that `path` is part of, if it is part of one."""
    for kind in (MegatronStore, DatatroveStore):
        for suffix in filter(path.name.endswith, kind.suffixes):
            return path.with_name(path.name.removesuffix(suffix) + kind.suffixes[0])
    return None


def open_store(tokens: epath.Path) -> TokenStore:
    """Opens the store whose file of `tokens` is given, in the format that its suffix names."""
    kind = DatatroveStore if tokens.suffix == DatatroveStore.suffixes[0] else MegatronStore
    return kind(os.fspath(tokens.with_suffix("")))


def write_store(
    stem: epath.Path, pieces: Iterable[tuple[list[int], bool]], vocab_size: int
) -> None:
    """Writes (ids, whether they end a document) as a Megatron store. The index appears last."""
    code = 8 if vocab_size <= 1 << 16 else 4
    dtype = np.dtype(_DTYPES[code])
    documents = tokens = start = 0
    with tempfile.TemporaryFile() as lengths:
        with replacing(epath.Path(f"{stem}.bin")) as file:
            for ids, ends in pieces:
                file.write(array.array(dtype.char, ids).tobytes())
                tokens += len(ids)
                if tokens - start >= 1 << 31:
                    raise UserError(f"Document {documents + 1} has over 2 billion tokens.")
                if ends:
                    lengths.write(struct.pack("<i", tokens - start))
                    documents, start = documents + 1, tokens
        with replacing(epath.Path(f"{stem}.idx")) as file:
            file.write(_HEADER.pack(_MAGIC, 1, code, documents, documents + 1))
            _write_index(file, lengths, documents, dtype.itemsize)


def _write_index(file: IO[bytes], lengths: IO[bytes], documents: int, width: int) -> None:
    lengths.seek(0)
    shutil.copyfileobj(lengths, file)
    lengths.seek(0)
    offset = 0
    for block in iter(functools.partial(lengths.read, 4 * _BLOCK), b""):
        sizes = np.frombuffer(block, "<i4").astype("<i8") * width
        file.write((offset + np.cumsum(sizes) - sizes).tobytes())
        offset += int(sizes.sum())
    for first in range(0, documents + 1, _BLOCK):
        file.write(np.arange(first, min(first + _BLOCK, documents + 1), dtype="<i8").tobytes())
