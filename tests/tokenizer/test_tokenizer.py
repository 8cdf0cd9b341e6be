"""What holds on either release of tokenizers, with no transformers at hand."""

import json
import pickle

import numpy as np
import pytest
import tokenizers

import flaxmodels as fm
from flaxmodels.tokenizer.portable import portable
from tests.support.checkpoints import MODERNBERT, published, tiny_tokenizer, ultrabert_tokenizer

TOKENIZER = tiny_tokenizer()
A, B, C = TOKENIZER.convert_tokens_to_ids(["a", "b", "c"])


def test_pairs_are_cut_and_padded():
    batch = TOKENIZER(["aaaaaa", "b"], ["cc", "c"], padding=True, truncation=True, max_length=8)
    assert batch.input_ids == [[1, A, A, A, 2, C, C, 2], [1, B, 2, C, 2, 0, 0, 0]]
    assert batch.attention_mask == [[1] * 8, [1] * 5 + [0] * 3]
    assert TOKENIZER("aaaaaaaaaa").input_ids == [1, *[A] * 10, 2]


def test_both_sides_can_be_the_left():
    left = tiny_tokenizer(padding_side="left", truncation_side="left", model_max_length=4)
    batch = left(["abc", "a"], padding=True, truncation=True, return_tensors="np")
    np.testing.assert_array_equal(batch.input_ids, [[1, B, C, 2], [0, 1, A, 2]])


def test_a_pad_id_and_a_chat_template_can_be_assigned():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token_id, tokenizer.chat_template = 2, "{{ pad_token * messages | length }}"
    assert tokenizer(["", "a"], padding=True).input_ids == [[1, 2, 2], [1, A, 2]]
    assert tokenizer.apply_chat_template([{"role": "user"}], tokenize=False) == "[SEP]"


@pytest.mark.parametrize(
    "setting",
    [
        {"padding_sid": "left"},
        {"padding_side": "up"},
        {"pad_token": "<p>"},
        {"model_max_length": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(tmp_path, setting):
    TOKENIZER.save(tmp_path)
    with pytest.raises(fm.UserError, match=next(iter(setting))):
        fm.Tokenizer.load(tmp_path, **setting)


def test_encode_takes_one_text_and_drops_none():
    with pytest.raises(fm.UserError, match="not list"):
        TOKENIZER.encode(["a", "b"])


def test_keywords_that_ported_scripts_bring():
    assert TOKENIZER("a", return_token_type_ids=False, return_attention_mask=False) == {
        "input_ids": [1, A, 2]
    }
    assert TOKENIZER.encode("abc", max_length=3, return_tensors="np").tolist() == [[1, A, 2]]
    assert TOKENIZER.decode([A, B], clean_up_tokenization_spaces=True) == "ab"


@pytest.mark.parametrize("ids", [[-100], [2**40], [0.5], "a", None])
def test_decoding_refuses_what_is_no_id(ids):
    with pytest.raises(fm.UserError, match="Cannot decode"):
        TOKENIZER.decode(ids)


def test_a_template_is_chosen_by_name_or_by_tools_and_can_leave_a_reply_open():
    names = "default", "tool_use", "rag"
    templates = [{"name": x, "template": x + " {{ messages[0].content }}."} for x in names]
    tokenizer, chat = tiny_tokenizer(chat_template=templates), [{"role": "user", "content": "a"}]
    for options, expected in [
        ({}, "default a."),
        ({"tools": []}, "tool_use a."),
        ({"chat_template": "rag", "continue_final_message": True}, "rag a"),
    ]:
        assert tokenizer.apply_chat_template(chat, tokenize=False, **options) == expected


def test_settings_saved_in_tokenizer_json_cut_nothing():
    spec = json.loads(TOKENIZER.definition)
    spec["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}
    spec["truncation"]["direction"] = "Right"
    assert fm.Tokenizer(json.dumps(spec)).encode("abc") == [1, A, B, C, 2]


def test_a_special_tokens_spelling_can_be_plain_text():
    tokenizer = ultrabert_tokenizer()
    ids = tokenizer.encode("a <|mask|>", split_special_tokens=True, add_special_tokens=False)
    assert tokenizer.mask_token_id not in ids
    assert tokenizer.decode(ids) == "a <|mask|>"
    assert tokenizer.encode("a <|mask|>")[-1] == tokenizer.mask_token_id


def test_ultrabert_ids_are_the_published_ones():
    tokenizer = ultrabert_tokenizer()
    france = [0, 504, 3575, 282, 4649, 314, 16, 30]
    assert tokenizer.encode("The capital of France is <|mask|>.") == france
    assert tokenizer.encode("in 2024,  12") == [0, 254, 216, 34, 32, 34, 36, 28, 216, 216, 33, 34]
    assert tokenizer.batch_decode(np.array([[0, 19556, 905, 17]]), True) == ["Hello world!"]


def test_added_tokens_are_counted_once():
    assert len(fm.Tokenizer.load(published(MODERNBERT))) == 50368


def test_saving_and_pickling_keep_everything(tmp_path):
    built = fm.Tokenizer(
        tokenizers.Tokenizer.from_str(TOKENIZER.definition), mask_token="[MASK]", chat_template="x"
    )
    built.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/tokenizer.json").read_text())["version"] == "1.0"
    texts = ["the sky is [MASK].", "a b"]
    for copy in (fm.Tokenizer.load(tmp_path / "saved"), pickle.loads(pickle.dumps(built))):
        assert copy.encode(*texts) == TOKENIZER.encode(*texts)
        assert (copy.mask_token_id, copy.config["chat_template"]) == (3, "x")


def test_a_file_in_the_newer_format_is_rewritten_for_every_release():
    spec = json.loads(TOKENIZER.definition)
    single = [{"ids": [1], "type_id": 0}, {"seq": "A", "type_id": 0}, {"ids": [2], "type_id": 0}]
    pattern = {"pattern": r" ?\p{L}+| ?[^\s\p{L}]+|\s+", "syntax": "fancy_regex"}
    spec |= {
        "version": "2.0",
        "pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"seq": "B", "type_id": 0}, single[2]],
        },
        "model": spec["model"] | {"byte_level": True},
    }
    texts = ["the sky is [MASK].", "a b"]
    assert fm.Tokenizer(portable(json.dumps(spec))).encode(*texts) == TOKENIZER.encode(*texts)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'setup.cfg' %}", "no loader"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% if %}", "line 1: Expected an expression"),
        ("<html>Not found</html>", "never reads the messages"),
    ],
)
def test_a_chat_template_stays_in_its_sandbox(template, message):
    with pytest.raises(fm.UserError, match=message):
        TOKENIZER.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template)


def test_a_message_is_text_and_never_a_template():
    template = "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    chat = [{"role": "user", "content": "{{ 7 * 7 }} <é>"}]
    rendered = TOKENIZER.apply_chat_template(chat, chat_template=template, tokenize=False)
    assert rendered == '"{{ 7 * 7 }} <é>"'


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((["a", None],), {}, "Text 2 must be a string"),
        ((b"a",), {}, "not bytes"),
        (({"text": "a"},), {}, "not a dict"),
        (("a\ud800",), {}, "surrogate"),
        ((["a", "b"], ["c"]), {}, "text_pair"),
        ((["a", "bb"],), {"return_tensors": "np"}, "padding=True"),
        (("a",), {"return_tensors": "pt"}, "return_tensors"),
        (("a",), {"truncation": True}, "pass max_length"),
        (("abc",), {"max_length": 1}, "no room"),
        (("a",), {"max_lenght": 9}, "no option max_lenght"),
        (("a",), {"max_length": float("nan")}, "max_length"),
        (("a",), {"max_length": 10**12, "padding": "max_length"}, "padding's length"),
        (("a",), {"pad_to_multiple_of": -8, "padding": True}, "pad_to_multiple_of"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(fm.UserError, match=message):
        TOKENIZER(*arguments, **options)
