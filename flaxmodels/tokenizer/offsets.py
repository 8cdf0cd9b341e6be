"""Which characters of a text each token stands for.

tokenizers 1.0 gives ids alone. A token's id tells its spelling, so the spellings are laid along the
text: by their lengths where they join up to it, and letter by letter where a normalizer changed it.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

# Byte-level BPE writes these bytes as themselves, and the others as U+0100 and up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_TO_LATIN_1 = dict(enumerate(_OTHERS, 256))
BYTE_ALPHABET = {b: chr(b) for b in _PRINTABLE} | {b: chr(n) for n, b in _TO_LATIN_1.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_CHARACTER = re.compile(rb"[^\x80-\xbf][\x80-\xbf]*")
# The longest run of letters that a tokenizer may drop, or make one unknown token of.
_MOST_SKIPPED = 256


class Spellings:
    """The bytes of text that each id stands for."""

    def __init__(self, definition: str, vocabulary: Mapping[str, int]) -> None:
        spec = json.loads(definition)
        model = spec["model"]
        steps = json.dumps([spec.get(step) for step in ("normalizer", "pre_tokenizer", "decoder")])
        is_byte_level = '"ByteLevel"' in steps or model.get("byte_level")
        prefix = model.get("continuing_subword_prefix") or ""
        suffix = model.get("end_of_word_suffix") or ""

        def spelled(token: str) -> bytes:
            token = token.removeprefix(prefix).removesuffix(suffix)
            if is_byte_level:
                return token.translate(_TO_LATIN_1).encode("latin-1", "ignore")
            byte = model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(token)
            return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()

        self._bytes = {number: spelled(token) for token, number in vocabulary.items()}
        for added in spec.get("added_tokens") or ():
            if (number := vocabulary.get(added["content"])) is not None:
                self._bytes[number] = added["content"].replace("▁", " ").encode()
        if (unknown := vocabulary.get(model.get("unk_token"), model.get("unk_id"))) is not None:
            self._bytes[unknown] = b""

    def offsets(self, text: str, ids: Sequence[int]) -> np.ndarray:
        """Returns each token's [start, end) in `text`. Tokens that share a character span it."""
        if not ids:
            return np.zeros((0, 2), int)
        pieces = [self._bytes.get(number, b"") for number in ids]
        spelled, sizes = b"".join(pieces), np.fromiter(map(len, pieces), int, len(pieces))
        is_first = np.frombuffer(spelled, np.uint8) & 0xC0 != 0x80
        before = np.concatenate([[0], is_first.cumsum()])  # characters begun before each byte
        stops = sizes.cumsum()
        starts = np.maximum(before[stops - sizes + (sizes > 0)] - (sizes > 0), 0)
        spans = np.stack([starts, before[stops]], axis=1)
        if spelled == (encoded := text.encode()):
            return spans
        if spelled == b" " + encoded:
            return np.maximum(spans - 1, [0, 1])
        characters = [each.decode(errors="replace")[0] for each in _CHARACTER.findall(spelled)]
        return _realigned(spans.tolist(), _sources(characters, text), len(text))


@functools.lru_cache(1 << 14)
def _letters(character: str) -> str:
    """What is left of a character under any of the usual normalizers."""
    parts = unicodedata.normalize("NFKD", character).casefold().replace("▁", " ")
    # Marks may have been put in another order.
    return "".join(
        "\u0301" if unicodedata.combining(c) else " " if c.isspace() else c for c in parts
    )


def _sources(characters: list[str], text: str) -> list[list[int]]:
    """For each spelled character, those of `text` that it came from: none if it was put in."""
    owners = [place for place, character in enumerate(text) for _ in _letters(character)]
    letters = "".join(map(_letters, text))
    sources: list[list[int]] = [[] for _ in characters]
    at = 0
    for found, character in zip(sources, characters, strict=True):
        for letter in _letters(character):
            reach = 1 if letter in " \u0301" else _MOST_SKIPPED
            if (place := letters.find(letter, at, at + reach)) >= 0:
                found.append(owners[place])
                at = place + 1
    return sources


def _realigned(spans: list[list[int]], sources: list[list[int]], length: int) -> np.ndarray:
    """A token with no source takes the gap between its neighbours."""
    places = [[place for found in sources[start:end] for place in found] for start, end in spans]
    starts = np.array([each[0] if each else length for each in places])
    ends = np.array([each[-1] + 1 if each else 0 for each in places])
    reached, upcoming = np.maximum.accumulate(ends), np.minimum.accumulate(starts[::-1])[::-1]
    lost = ends == 0
    gaps = np.stack([np.minimum(reached, upcoming), upcoming], axis=1)
    return np.where(lost[:, None], gaps, np.stack([starts, ends], axis=1))
