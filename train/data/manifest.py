"""The .json beside each store that we write: what made it, and from what."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from flaxmodels.io.reading import check_version, read_json
from flaxmodels.tokenizer import Tokenizer

_FORMAT = "flaxmodels-tokens"
_VERSION = 1
_MOST_BYTES = 1 << 16
_SHARD = re.compile(r"(\d{5,})-of-(\d{5,})\.(idx|json)")
# Tells apart tokenizers that share a vocabulary but normalise or split text differently.
_PROBE = "In 2024,  12 Caf\u00e9s (cafe\u0301s) can't\n\n\tSELL 1234567 \u4e2d\u6587 \ufb01les_x!"


def shard_name(shard: int, shards: int) -> str:
    """Returns the file stem of number `shard` among so many `shards`."""
    return f"{shard:05d}-of-{shards:05d}"


def shards_among(files: Sequence[epath.Path]) -> list[tuple[int, int]]:
    """Returns (shard, of how many) for each shard that `files` show to be begun."""
    matches = filter(None, (_SHARD.fullmatch(path.name) for path in files))
    return sorted({(int(match[1]), int(match[2])) for match in matches})


def fingerprint(tokenizer: Tokenizer) -> str:
    """Returns a digest of the ids that `tokenizer` gives, however its files are written."""
    probe = tokenizer.encode(_PROBE, add_special_tokens=False)
    return _digest([sorted(tokenizer.get_vocab().items()), probe])


def describe(tokenizer: Tokenizer, inputs: Sequence[epath.Path], text_field: str) -> dict[str, Any]:
    """Returns the manifest of a store that `tokenizer` makes of the `text_field` of `inputs`."""
    stats = ((path.name, path.stat()) for path in inputs)
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "tokenizer": fingerprint(tokenizer),
        "inputs": _digest([(name, stat.length, stat.mtime) for name, stat in stats]),
        "text_field": text_field,
    }


def read_manifest(stem: str) -> dict[str, Any] | None:
    """Returns the manifest of the store at `stem`, or None if another program wrote the store."""
    return read_versioned(epath.Path(f"{stem}.json"), _FORMAT, _VERSION)


def read_versioned(path: epath.Path, kind: str, version: int) -> dict[str, Any] | None:
    """Reads a JSON file at `path` of our format `kind`, up to `version`.

    Returns None if the file is absent or is something else.
    """
    # Beside another program's store, a file of this name may be the corpus itself.
    if not path.exists() or path.stat().length > _MOST_BYTES:
        return None
    content = read_json(path)
    if not isinstance(content, dict) or content.get("format") != kind:
        return None
    check_version(str(path), content.get("version"), version)
    return content


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
