import itertools

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.pipelines import Placed
from flaxmodels.sharding import make_mesh
from tests.support.checkpoints import (
    assert_same_guesses,
    tiny_loaded,
    tiny_tokenizer,
    torch_folder,
    ultrabert_tokenizer,
)
from tests.support.helpers import FAMILIES, assert_close

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("quick_compile")

TEXTS = ["the sky is [MASK].", "[MASK] is a [MASK], " * 4, "[MASK]", "a rose is " * 9 + "[MASK]"]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    torch_folder(folder, request.param, vocab_size=len(tiny_tokenizer()))
    return folder


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 2, "targets": [" the", "a", "Ġis", " sky"]}, {"targets": "b"}],
    ids=str,
)
def test_results_are_transformers(folder, options):
    ours, theirs = fm.pipeline("fill-mask", folder), transformers.pipeline("fill-mask", str(folder))
    assert_same_guesses(ours(TEXTS, **options), theirs(TEXTS, **options), 1e-5)


def test_features_are_transformers(folder):
    ours = fm.pipeline("feature-extraction", folder)
    expected = transformers.pipeline("feature-extraction", str(folder))(TEXTS)
    for found, wanted in zip(ours(TEXTS), expected, strict=True):
        assert isinstance(found[0][0][0], float)
        assert_close(found, wanted)
    assert_close(ours(TEXTS[0], return_tensors=True), expected[0])


def test_ultrabert_fills_with_one_space(tmp_path):
    torch_folder(tmp_path, "ultrabert", tokenizer=ultrabert_tokenizer(), vocab_size=49152)
    ours = fm.pipeline("fill-mask", tmp_path)
    theirs = transformers.pipeline("fill-mask", str(tmp_path))
    (guess,) = ours("The sky is <|mask|>.", targets=" blue")
    assert (guess["token_str"], guess["sequence"]) == (" blue", "The sky is blue.")
    texts = ["The sky is <|mask|>.", "<|mask|> <|mask|>!"]
    assert_same_guesses(ours(texts), theirs(texts), 1e-7)


def test_all_devices_share_the_work(folder):
    texts = TEXTS * 5
    mesh = make_mesh(replica=2, fsdp=2, tensor=2, devices=jax.devices("cpu"))
    sharded = fm.pipeline("fill-mask", folder, mesh=mesh)(texts)
    assert_same_guesses(sharded, fm.pipeline("fill-mask", folder)(TEXTS) * 5, 1e-5)


def test_an_endless_stream_comes_out_in_order():
    fill = fm.pipeline("fill-mask", tiny_loaded(num_hidden_layers=1), batch_tokens=32, targets=".")
    words = ("a" * (1 + n % 19) + "b" * (n % 7) for n in itertools.count())
    words, expected = itertools.tee(words)
    results = fill.stream(f"{word} [MASK]" for word in words)
    for (guess,), word in itertools.islice(zip(results, expected, strict=True), 600):
        assert guess["sequence"] == f"{word}."


def test_any_keyword_of_a_call_can_be_a_default():
    model = tiny_loaded(num_hidden_layers=1)
    features = fm.pipeline("feature-extraction", model, return_tensors=True)
    assert features("abc").shape == (1, 5, 32)
    assert features("abc", return_tensors=False) == features("abc").tolist()
    assert fm.pipeline("embedding", model, truncate_dim=4)([]).shape == (0, 4)


def test_a_text_is_cut_only_on_request_and_never_in_silence(caplog):
    features = fm.pipeline("feature-extraction", tiny_loaded(max_position_embeddings=16))
    texts = ["abc", "b" * 20]
    with pytest.raises(fm.UserError, match="Text 2 has 22 tokens, and the limit is 16"):
        features(texts)
    cut = features(texts, truncation=True, return_tensors=True)
    assert "Text 2 has 22 tokens and is cut to 16" in caplog.text
    np.testing.assert_array_equal(cut[1], features(["abc", "b" * 14], return_tensors=True)[1])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["[MASK]", "no mask"], {}, r"Text 2 has no \[MASK\]"),
        ("aaaa [MASK]", {"max_length": 4, "truncation": True}, r"no \[MASK\]"),
        (["[MASK]", None], {}, "Text 2 must be a string"),
        (["[MASK]", "\ud800"], {}, "Text 2 is not valid Unicode"),
        (7, {}, "Expected texts"),
        ("[MASK]", {"truncation": "do_not_truncate"}, "truncation = .* boolean"),
        ("[MASK]", {"top_k": 0}, "top_k"),
        ("[MASK]", {"topk": 1}, "Did you mean top_k"),
        ("[MASK]", {"batch_size": 8}, "batch_tokens"),
        ("[MASK]", {"max_length": float("nan")}, "max_length"),
        ("[MASK]", {"targets": [7]}, "targets"),
        ([Placed("none", "a.txt, line 7")], {}, r"a\.txt, line 7 has no"),
        ("[MASK]", {"targets": []}, "targets is empty"),
        ("[MASK]", {"targets": [""]}, "no token"),
        ("[MASK]", {"max_length": 10**6}, "max_length"),
    ],
)
def test_bad_input(texts, options, message):
    with pytest.raises(fm.UserError, match=message):
        fm.pipeline("fill-mask", tiny_loaded())(texts, **options)


def test_models_that_cannot_fill_masks(tmp_path):
    tiny_loaded(head="none").save(tmp_path)
    with pytest.raises(fm.UserError, match="needs a masked-lm head"):
        fm.pipeline("fill-mask", tmp_path)
    with pytest.raises(fm.UserError, match="another model's"):
        fm.pipeline("fill-mask", tiny_loaded(vocab_size=8))("z [MASK]")
    with pytest.raises(fm.UserError, match="task must be one of"):
        fm.pipeline("fill", tmp_path)


@pytest.mark.parametrize("task", ["fill-mask", "embedding", "feature-extraction"])
def test_nan_is_no_result(task):
    m = tiny_loaded(num_hidden_layers=1)
    m.params["model"]["norm"]["scale"] *= np.nan
    with pytest.raises(fm.UserError, match="NaN"):
        fm.pipeline(task, m)("a [MASK]")
