"""Offsets, on any release of tokenizers, and against those that 0.23 computes itself."""

import json
import unicodedata

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxmodels as fm
from tests.support.checkpoints import (
    MODERNBERT,
    SMOLLM2,
    published,
    tiny_tokenizer,
    ultrabert_tokenizer,
)

TEXTS = ["Über 308 points,   ranking\n\tsixth. ", "\ufeff黑豹队的防守 🙂 x", "", " a"]


def sentencepiece_like():
    """As Gemma's: spaces become ▁, and what the vocabulary lacks falls back to bytes."""
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "n", "▁a", "an"]
    model = {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True}
    model |= {"vocab": {t: n for n, t in enumerate(tokens)}, "merges": [["▁", "a"], ["a", "n"]]}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    spec = {"version": "1.0", "added_tokens": [], "normalizer": spaces, "model": model}
    return fm.Tokenizer(json.dumps(spec))


MAKERS = {
    "modernbert": lambda: fm.Tokenizer.load(published(MODERNBERT)),
    "ultrabert": ultrabert_tokenizer,
    "smollm2": lambda: fm.Tokenizer.load(published(SMOLLM2)),
    "sentencepiece": sentencepiece_like,
}


@pytest.fixture(scope="module", params=MAKERS)
def tokenizer(request):
    return MAKERS[request.param]()


@pytest.fixture(scope="module")
def spaced(tokenizer):
    return tokenizer.with_prefix_space()


@pytest.fixture(scope="module")
def library(tokenizer):
    if not hasattr(tokenizers.Encoding, "offsets"):
        pytest.skip("tokenizers 1.0 has no offsets to compare with")
    return tokenizers.Tokenizer.from_str(tokenizer.definition)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(text=st.one_of(st.sampled_from(TEXTS), st.text("an é中🙂\n\r\t1.'\u00a0\u200d")))
def test_offsets_are_the_librarys(tokenizer, library, text):
    expected = library.encode(text, add_special_tokens=False).offsets
    assert list(map(tuple, tokenizer.locate([text])[0].offsets.tolist())) == expected


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    words=st.lists(st.sampled_from(["an", "cafe\u0301", "한글", "\u212b", "q\u0307\u0323", "   "]))
)
def test_a_word_is_found_after_text_that_the_normalizer_changes(spaced, words):
    text = unicodedata.normalize("NFD", " ".join(words[:2])) + " ".join([*words[2:], " a"])
    offsets = spaced.locate([text])[0].offsets.tolist()
    assert text[slice(*offsets[-1])].strip() == "a"
    covered = {place for start, end in offsets for place in range(start, end)}
    assert covered >= {place for place, character in enumerate(text) if character != " "}


def test_words_alone_encode_as_running_text_with_a_prefix_space(tokenizer, spaced):
    words = ["an", "anna", "in", "2024"]
    running = tokenizer.encode(" " + " ".join(words))
    assert spaced(words, is_split_into_words=True).input_ids == running
    assert spaced.encode(" ".join(words)) == running
    assert spaced.with_prefix_space() is spaced


def test_dropped_characters_and_stripped_spaces_shift_nothing():
    text = "the 中 sky  [MASK] is"
    encoding = tiny_tokenizer()(text, return_offsets_mapping=True)
    found = [text[start:end].strip() for start, end in encoding.offset_mapping]
    assert found == ["", "t", "he", "", "s", "k", "y", "[MASK]", "is", ""]
    assert encoding.sequence_ids() == [None, *[0] * 8, None]
