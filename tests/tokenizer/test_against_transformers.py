import hashlib
import shutil

import pytest
import tokenizers

import flaxmodels as fm
from tests.support.checkpoints import (
    MODERNBERT,
    SMOLLM2,
    published,
    tiny_tokenizer,
    ultrabert_tokenizer,
)

transformers = pytest.importorskip("transformers")

TEXTS = ["The sky is [MASK].", "The sky is <|mask|>.", " naïve 中文 🙂\r\n in 2024,  12", ""]


@pytest.fixture(scope="module", params=["modernbert", "ultrabert", "built"])
def pair(request, tmp_path_factory):
    """Our tokenizer, and what AutoTokenizer makes of the same files."""
    source = tmp_path_factory.mktemp("tokenizer")
    if request.param == "modernbert":
        source = published(MODERNBERT)
    elif request.param == "ultrabert":
        ultrabert_tokenizer().save(source)
    else:
        tiny = tiny_tokenizer()
        fm.Tokenizer(tokenizers.Tokenizer.from_str(tiny.definition), **tiny.config).save(source)
    return fm.Tokenizer.load(source), transformers.AutoTokenizer.from_pretrained(source)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_special_tokens": False},
        {"padding": True, "pad_to_multiple_of": 8},
        {"padding": True, "padding_side": "left"},
        {"padding": "max_length", "truncation": True, "max_length": 9},
        {"max_length": 6},
    ],
    ids=str,
)
def test_texts_and_pairs(pair, options):
    ours, theirs = pair
    for inputs in ([TEXTS[0]], [TEXTS], [TEXTS[:3], TEXTS[2::-1]], TEXTS[:2], TEXTS[2:]):
        expected = theirs(*inputs, **options)
        assert ours(*inputs, **options) == {k: expected[k] for k in ("input_ids", "attention_mask")}


@pytest.mark.parametrize(
    "settings",
    [
        {"padding_side": "left", "truncation_side": "left", "model_max_length": 6},
        {"split_special_tokens": True, "pad_token": "[SEP]", "model_max_length": 30},
    ],
    ids=str,
)
def test_settings_hold_when_loaded_assigned_or_saved(tmp_path, settings):
    tiny_tokenizer().save(tmp_path / "plain")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "plain", **settings)
    assigned = fm.Tokenizer.load(tmp_path / "plain")
    for name, value in settings.items():
        setattr(assigned, name, value)
    assigned.save(tmp_path / "saved")
    loaded = fm.Tokenizer.load(tmp_path / "plain", **settings)
    expected = theirs(TEXTS, padding=True, truncation=True).input_ids
    for ours in (assigned, loaded, fm.Tokenizer.load(tmp_path / "saved")):
        assert ours(TEXTS, padding=True, truncation=True).input_ids == expected


def test_decoding_and_special_tokens(pair):
    ours, theirs = pair
    ids = theirs(TEXTS, padding=True).input_ids
    for skip in (False, True):
        assert ours.batch_decode(ids, skip) == theirs.batch_decode(ids, skip_special_tokens=skip)
    assert (ours.mask_token_id, ours.pad_token_id) == (theirs.mask_token_id, theirs.pad_token_id)
    assert len(ours) == len(theirs)


def test_the_rebuilt_ultrabert_tokenizer_is_the_published_one(shared, tmp_path):
    path = tmp_path / "tokenizer.json"
    tokenizers.Tokenizer.from_str(ultrabert_tokenizer().definition).save(str(path))
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith("38734bb17ef19f84")
    shutil.copy(shared / "reference/configs/UltraBERT-150M/tokenizer_config.json", tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert fm.Tokenizer.load(tmp_path)(TEXTS).input_ids == theirs(TEXTS).input_ids


def test_chat_templates():
    ours = fm.Tokenizer.load(published(SMOLLM2))
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi!"}]
    for chats, options in [
        (chat, {"tokenize": False}),
        (chat[:1], {"add_generation_prompt": True}),
        ([chat, chat[:1]], {"padding": True}),
    ]:
        expected = theirs.apply_chat_template(chats, **options)
        expected = expected if isinstance(expected, str) else dict(expected)
        assert ours.apply_chat_template(chats, **options) == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": True, "padding_side": "left", "add_special_tokens": False},
        {"max_length": 9, "truncation": True},
        {"max_length": 10, "truncation": True},
        {"max_length": 16, "truncation": "only_second", "stride": 2, "padding": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("in_words", [False, True])
def test_offsets_words_and_overflow(pair, options, in_words):
    ours, theirs = pair
    firsts = ["the sky is", "a, b", "is it a sky"]
    seconds = ["a rose is a rose, is a rose is a rose is the rose is a rose.", "the sky is", "it"]
    options = options | {"is_split_into_words": in_words, "return_offsets_mapping": True}
    options["return_overflowing_tokens"] = "stride" in options
    if in_words:
        firsts, seconds = ([text.split() for text in texts] for texts in (firsts, seconds))
    for inputs in [(firsts, seconds), (firsts[0], seconds[0]), (firsts,)]:
        found, expected = ours(*inputs, **options), theirs(*inputs, **options)
        assert found == {key: expected[key] for key in expected if key != "token_type_ids"}
        for row in range(len(expected.encodings)):
            assert found.sequence_ids(row) == expected.sequence_ids(row)
            assert not in_words or found.word_ids(row) == expected.word_ids(row)


def test_tokenize_and_vocab_size(pair):
    ours, theirs = pair
    assert ours.tokenize(TEXTS[2]) == theirs.tokenize(TEXTS[2])
    assert ours.vocab_size == theirs.vocab_size


def test_transformers_loads_the_prefix_space(pair, tmp_path):
    spaced, words = pair[0].with_prefix_space(), ["the", "sky"]
    spaced.save(tmp_path / "spaced")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "spaced")
    assert theirs(words, is_split_into_words=True).input_ids == pair[1](" the sky").input_ids


@pytest.mark.parametrize("name", ["GemmaTokenizer", "LlamaTokenizer", "GPT2Tokenizer"])
def test_a_familys_padding_side_needs_no_setting(name):
    ours = tiny_tokenizer(tokenizer_class=name)
    assert ours.padding_side == getattr(transformers, name).padding_side
    assert ours.batch_decode([[1]], clean_up_tokenization_spaces=False) == ["[CLS]"]
