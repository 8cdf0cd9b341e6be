"""A tokenizer's damaged file works or gives a `UserError`, in little time and memory."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flaxmodels as fm
from tests.support.checkpoints import tiny_tokenizer
from tests.support.fuzzing import altered, capped, damaged, fuzz

TEMPLATE = "{% for turn in messages %}{{ cls_token + turn['content'] | trim }}{% endfor %}"
TEMPLATES = [{"name": "default", "template": TEMPLATE}]
FILES = tiny_tokenizer(model_max_length=8, padding_side="left", chat_template=TEMPLATES).files()
FILES["special_tokens_map.json"] = b'{"bos_token": {"content": "[CLS]"}}'
USES = [
    lambda t: t(["the sky", "a"], ["is", "b"], padding="max_length", truncation=True),
    lambda t: t("the sky [MASK] é", return_offsets_mapping=True, return_tensors="np"),
    lambda t: t.with_prefix_space()(["a", "b"], is_split_into_words=True),
    lambda t: t.apply_chat_template([{"role": "user", "content": "a"}]),
    lambda t: (t.decode(t.all_special_ids + t.encode("the sky")), repr(t), t.vocab_size),
]


@pytest.fixture(scope="module")
def use(tmp_path_factory):
    def use(changed):
        folder = tmp_path_factory.mktemp("tokenizer")
        for name, content in (FILES | changed).items():
            (folder / name).write_bytes(content)
        results = []
        for each in USES:
            with capped():
                results.append(each(fm.Tokenizer.load(folder)))
        return results

    assert len(use({})) == len(USES)
    return use


@fuzz(60)
@given(name=st.sampled_from(list(FILES)), data=st.data())
def test_values_of_another_type(use, name, data):
    use({name: json.dumps(data.draw(altered(json.loads(FILES[name])))).encode()})


@fuzz(40)
@given(name=st.sampled_from([*FILES, "chat_template.jinja"]), data=st.data())
def test_damaged_bytes(use, name, data):
    content = FILES.get(name, TEMPLATE.encode())
    use({name: data.draw(damaged(content, [b"[" * 5000, b"9" * 5000, b"{{", b'"']))})
