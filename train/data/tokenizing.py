"""Turns documents into a token store."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from flaxmodels.errors import UserError
from flaxmodels.io.paths import absolute, make_folder
from flaxmodels.io.writing import json_bytes, remove_leftovers, write_file
from flaxmodels.readers.sources import find_files
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.data import manifest
from flaxmodels.train.data.documents import Piece, read_pieces
from flaxmodels.train.data.store import MegatronStore, write_store

_logger = logging.getLogger(__name__)

_CHARACTERS_PER_CORE = 1 << 18


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """Describes a finished shard. `store` is its path without a suffix."""

    store: str
    documents: int
    tokens: int


def tokenize(
    inputs: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str],
    tokenizer: Tokenizer | str | os.PathLike[str],
    *,
    text_field: str = "text",
    shard: int = 0,
    shards: int = 1,
    on_tokens: Callable[[int], object] = lambda count: None,
) -> Tokenized:
    """Writes one shard of a Megatron store into the folder `out`, on all cores.

    Args:
        inputs: files, folders or globs of text, JSON Lines (also .gz and .zst) or Parquet.
        out: the folder that all shards share. A finished shard is left as it is.
        tokenizer: a tokenizer, or the hub id or folder of one.
        text_field: the field or column of a record that holds its text.
        shard: which of the `shards` to write, from 0.
        shards: into how many jobs the work is split.
        on_tokens: called with the number of tokens in each batch.
    """
    if not 0 <= shard < shards:
        raise UserError(f"Shards count from 0 to {shards - 1}, so there is no shard {shard}.")
    folder = absolute(out)
    files = find_files([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    files = [path for path in files if path.parent != folder]
    if not files:
        raise UserError(f"All the inputs lie in {out}. Give the store a folder of its own.")
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.load(tokenizer)

    by_file = len(files) >= shards
    own_files = files[shard::shards] if by_file else files
    stem = folder / manifest.shard_name(shard, shards)
    make_folder(folder)
    if _claim(stem, shards, manifest.describe(tokenizer, own_files, text_field)):
        pieces = _nonempty(own_files, text_field, may_lack_text=shards > 1)
        pieces = pieces if by_file else _every_nth_document(pieces, shard, shards)
        # After a failure the manifest stays, so that a run refuses the corpus as incomplete.
        write_store(stem, _encoded(pieces, tokenizer, on_tokens), len(tokenizer))
    store = MegatronStore(os.fspath(stem))
    return Tokenized(os.fspath(stem), store.documents, len(store))


def _claim(stem: epath.Path, shards: int, description: dict[str, object]) -> bool:
    """Whether the shard is still to be written."""
    folder = stem.parent
    present = list(folder.iterdir())
    indices = [path for path in present if path.suffix == ".idx"]
    for _, count in manifest.shards_among(indices):
        if count != shards:
            raise UserError(f"{folder} holds a store of {count} shards. Give a new folder.")
    earlier = manifest.read_manifest(os.fspath(stem))
    own = {path.suffix for path in present if path.stem == stem.name}
    if (own and earlier is None) or (".idx" in own and earlier != description):
        raise UserError(f"{stem} was made from other files or settings. Give a new folder.")
    if ".idx" in own:
        return False
    remove_leftovers(folder, stem.name)
    write_file(epath.Path(f"{stem}.json"), json_bytes(description))
    return True


def _nonempty(files: list[epath.Path], text_field: str, may_lack_text: bool) -> Iterator[Piece]:
    empty, at_start, has_text = 0, True, False
    for text, ends in (piece for path in files for piece in read_pieces(path, text_field)):
        if at_start and ends and not text.strip():
            empty += 1
        else:
            at_start, has_text = ends, True
            yield text, ends
    if not (has_text or may_lack_text):
        others = f", nor have the other {len(files) - 1:,} files" if files[1:] else ""
        raise UserError(f"{files[0]} has no text in it{others}.")
    if empty:
        _logger.warning("Left out %d empty documents.", empty)


def _every_nth_document(pieces: Iterable[Piece], first: int, step: int) -> Iterator[Piece]:
    number = 0
    for piece in pieces:
        if number % step == first:
            yield piece
        number += piece[1]


def _encoded(
    pieces: Iterable[Piece], tokenizer: Tokenizer, on_tokens: Callable[[int], object]
) -> Iterator[tuple[list[int], bool]]:
    """Each piece's ids, with the special tokens that frame a text around each document."""
    bare, framed = (tokenizer.encode("a", add_special_tokens=flag) for flag in (False, True))
    start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    opening, closing = framed[:start], framed[start + len(bare) :]

    def encode(batch: list[Piece]) -> list[tuple[list[int], bool]]:
        texts, ends = zip(*batch, strict=True)
        rows = tokenizer.encode_batch(texts, add_special_tokens=False, split_special_tokens=True)
        return list(zip(rows, ends, strict=True))

    at_start = True
    for batch in _overlapped(encode, _batched(pieces)):
        on_tokens(sum(len(ids) for ids, _ in batch))
        for ids, ends in batch:
            yield (opening if at_start else []) + ids + (closing if ends else []), ends
            at_start = ends


def _batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    budget = _CHARACTERS_PER_CORE * (os.cpu_count() or 1)
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece[0]) + 64) >= budget:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _overlapped(function: Callable[[list], list], batches: Iterable[list]) -> Iterator[list]:
    """`map`, with the next batch read and the last one written while the function runs."""
    with ThreadPoolExecutor(1) as pool:
        running = None
        for batch in batches:
            finished, running = running, pool.submit(function, batch)
            if finished:
                yield finished.result()
        if running:
            yield running.result()
