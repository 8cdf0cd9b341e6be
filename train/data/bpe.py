"""Learns a small byte-level BPE tokenizer. `tokenizers` 1.0 has no trainer."""

import heapq
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from flaxmodels.errors import UserError
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.tokenizer.offsets import BYTE_ALPHABET

_END, _SEPARATOR, _MASK = _SPECIAL = ("<|endoftext|>", "<|sep|>", "<|mask|>")
# Close to how the ByteLevel step splits text. It only decides what is counted.
_WORD = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")
_LONGEST_WORD = 64

Pair = tuple[str, str]


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learns up to `vocab_size` tokens from `texts`, with UltraBERT's special tokens among them."""
    vocabulary = dict.fromkeys([*_SPECIAL, *BYTE_ALPHABET.values()])
    if vocab_size < len(vocabulary):
        raise UserError(f"A new tokenizer needs model.vocab_size of {len(vocabulary)} or more.")
    counts = Counter(word[:_LONGEST_WORD] for text in texts for word in _WORD.findall(text))
    merges = []
    for pair in _merges(counts):
        if len(vocabulary) == vocab_size:
            break
        merges.append(pair)
        vocabulary["".join(pair)] = None
    return Tokenizer(
        json.dumps(_definition(list(vocabulary), merges), ensure_ascii=False),
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), _END),
        sep_token=_SEPARATOR,
        mask_token=_MASK,
    )


def _merges(word_counts: Counter[str]) -> Iterable[Pair]:
    """The most frequent pair of neighbours, again and again, until none occurs twice."""
    words = [[BYTE_ALPHABET[byte] for byte in word.encode()] for word in word_counts]
    weights = list(word_counts.values())
    counts: defaultdict[Pair, int] = defaultdict(int)
    holders: defaultdict[Pair, set[int]] = defaultdict(set)

    def count(number: int, totals: defaultdict[Pair, int]) -> None:
        for pair in itertools.pairwise(words[number]):
            totals[pair] += weights[number]
            holders[pair].add(number)

    for number in range(len(words)):
        count(number, counts)
    heap = sorted((-total, pair) for pair, total in counts.items())
    while heap and heap[0][0] < -1:
        negated, best = heapq.heappop(heap)
        if -negated != counts[best]:
            continue  # Out of date: its present count has an entry of its own.
        yield best
        changes: defaultdict[Pair, int] = defaultdict(int)
        for number in holders.pop(best):
            if best in (pairs := list(itertools.pairwise(words[number]))):
                for pair in pairs:
                    changes[pair] -= weights[number]
                words[number] = _joined(words[number], best)
                count(number, changes)
        for pair, change in changes.items():
            if change:
                counts[pair] += change
                heapq.heappush(heap, (-counts[pair], pair))


def _joined(word: list[str], pair: Pair) -> list[str]:
    joined: list[str] = []
    for symbol in word:
        if joined and (joined[-1], symbol) == pair:
            joined[-1] += symbol
        else:
            joined.append(symbol)
    return joined


def _definition(tokens: list[str], merges: list[Pair]) -> dict[str, Any]:
    """The contents of tokenizer.json."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = {"single_word": False, "rstrip": False, "normalized": False, "special": True}

    def framed(token: str, text: str, type_id: int) -> list[dict[str, Any]]:
        return [
            {"SpecialToken": {"id": token, "type_id": 0}},
            {"Sequence": {"id": text, "type_id": type_id}},
        ]

    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": number, "content": token, "lstrip": token == _MASK, **flags}
            for number, token in enumerate(_SPECIAL)
        ],
        "normalizer": None,
        "pre_tokenizer": {**byte_level, "use_regex": True},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": framed(_END, "A", 0),
            "pair": framed(_END, "A", 0) + framed(_SEPARATOR, "B", 1),
            "special_tokens": {
                token: {"id": token, "ids": [tokens.index(token)], "tokens": [token]}
                for token in (_END, _SEPARATOR)
            },
        },
        "decoder": {**byte_level, "use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": merges,
        },
    }
