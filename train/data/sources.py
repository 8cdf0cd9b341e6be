"""Sorts a source's files into token stores and documents, and opens the stores."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from flaxmodels.errors import UserError
from flaxmodels.io.paths import as_path
from flaxmodels.io.reading import READ_THREADS
from flaxmodels.io.writing import write_file
from flaxmodels.readers.sources import find_files
from flaxmodels.train.data import manifest, python_docs
from flaxmodels.train.data.store import TokenStore, open_store, token_file

_logger = logging.getLogger(__name__)

# Above this, accelerators would stand idle for minutes while one host tokenizes.
_MOST_TEXT_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True)
class SourceFiles:
    """The token file of each store, and the files still to be tokenized."""

    stores: list[epath.Path]
    documents: list[epath.Path]


def find_source(patterns: Sequence[str], out: epath.Path | None = None) -> SourceFiles:
    """Returns the files that `patterns` name, except those of the run in `out`."""
    stores, documents = [], []
    for pattern in patterns:
        index = as_path(f"{pattern}.idx")  # Megatron names a store by its prefix.
        files = find_files([index if not as_path(pattern).exists() and index.exists() else pattern])
        files = [path for path in files if out not in path.parents]
        found = list(filter(None, map(token_file, files)))
        if as_path(pattern).is_dir():
            _check_complete(files)
        stores += found
        if not found:
            documents += files
            continue
        stems = tuple({f"{path.with_suffix('')}." for path in found})
        if others := [path for path in files if not str(path).startswith(stems)]:
            _logger.warning(
                "%s holds token stores, so its %d other files, such as %s, are not read.",
                *(pattern, len(others), others[0].name),
            )
    return SourceFiles(list(dict.fromkeys(stores)), list(dict.fromkeys(documents)))


def source_to_tokenize(
    patterns: Sequence[str], out: epath.Path, scratch: epath.Path
) -> SourceFiles:
    """Calls `find_source` with `patterns` and `out`, and refuses too much text to tokenize now.

    The text of `python-docs` is written into `scratch`.
    """
    source = find_source([each for each in patterns if each != python_docs.NAME], out)
    if python_docs.NAME in patterns:
        source.documents.append(scratch / f"{python_docs.NAME}.jsonl")
        write_file(source.documents[-1], python_docs.json_lines())
    if sum(path.stat().length for path in source.documents) > _MOST_TEXT_BYTES:
        raise UserError(
            f"{', '.join(patterns)} is over 1 GiB. Run `flaxmodels tokenize` on it, and give the "
            "store."
        )
    return source


def open_stores(stores: Sequence[epath.Path], fingerprint: str) -> list[TokenStore]:
    """Opens each store, unless its manifest names a tokenizer with another `fingerprint`."""

    def checked(tokens: epath.Path) -> TokenStore:
        stem = str(tokens.with_suffix(""))
        made_by = (manifest.read_manifest(stem) or {}).get("tokenizer", fingerprint)
        if made_by != fingerprint:
            raise UserError(
                f"{stem} was made with another tokenizer than this run's. Set tokenizer to that "
                "one, or tokenize the text again."
            )
        return open_store(tokens)

    with ThreadPoolExecutor(READ_THREADS) as pool:
        return list(pool.map(checked, stores))


def _check_complete(files: Sequence[epath.Path]) -> None:
    """A job array that lost a task must not silently shrink the corpus."""
    folders: dict[epath.Path, list[epath.Path]] = {}
    for path in files:
        folders.setdefault(path.parent, []).append(path)
    for folder, paths in folders.items():
        finished = manifest.shards_among([path for path in paths if path.suffix == ".idx"])
        begun = finished or manifest.shards_among(paths)
        if not begun or not manifest.read_manifest(str(folder / manifest.shard_name(*begun[0]))):
            continue
        shards, done = begun[0][1], {shard for shard, _ in finished}
        if (first := next(n for n in itertools.count() if n not in done)) < shards:
            raise UserError(
                f"{folder} lacks {shards - len(done)} of its {shards} shards. Finish it, first "
                f"with `flaxmodels tokenize ... --shard {first} --shards {shards}`."
            )
