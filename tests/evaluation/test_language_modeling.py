"""Perplexity and masked loss, against transformers."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxmodels as fm
from benchmarks.peers import pytorch_eval
from flaxmodels.evaluation import log_probs
from flaxmodels.evaluation.language_modeling import MaskedLoss, causal_probes
from flaxmodels.sharding import make_mesh
from tests.evaluation.samples import causal_tokenizer, sentences, write_lines
from tests.support.checkpoints import tiny_loaded, tiny_tokenizer, torch_folder
from tests.support.helpers import VOCAB_SIZE, tiny_model

TEXTS = sentences(9, longest=20)
ALONE = {"mesh": None, "batch_tokens": 64}


@pytest.fixture
def records(tmp_path):
    return write_lines(tmp_path / "texts.jsonl", ({"text": text} for text in TEXTS))


def test_perplexity_equals_the_sliding_window_of_transformers(tmp_path):
    torch_folder(tmp_path, "llama", "causal-lm", causal_tokenizer(bos=False))
    (file := tmp_path / "text.txt").write_bytes("\r\n".join([*TEXTS, ""]).encode())
    for stride in (7, 31, 32):
        expected = pytorch_eval.perplexity(tmp_path, file, 32, stride)
        found = fm.evaluate(tmp_path, "perplexity", file, max_length=32, stride=stride, **ALONE)
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_each_window_of_gemma_2_starts_with_one_bos(tmp_path):
    torch = pytest.importorskip("torch")
    tokenizer = causal_tokenizer(bos=True)
    theirs = torch_folder(tmp_path, "gemma2", "causal-lm", tokenizer)
    ids = tokenizer.encode(text := " ".join(TEXTS), add_special_tokens=False)
    rows = [torch.tensor([[1, *ids[start : start + 31]]]) for start in range(0, len(ids), 31)]
    total = sum(theirs(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    for start in ("", "[CLS]"):
        data = write_lines(tmp_path / "text.jsonl", [{"text": start + text}])
        found = fm.evaluate(tmp_path, "perplexity", data, max_length=32, **ALONE)
        assert found["loss"] == pytest.approx(total / len(ids), rel=1e-5)
        assert found["counts"] == {"texts": 1, "tokens": len(ids)}


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 60), st.integers(2, 12), st.integers(1, 11), st.booleans())
def test_overlapping_windows_score_each_token_once(size, length, stride, has_bos):
    ids, bos = np.arange(100, 100 + size), np.ones(int(has_bos), int)
    probes = list(causal_probes(ids, bos, length, min(stride, length - 1)))
    assert [token for probe in probes for token in probe.targets] == list(ids[not has_bos :])
    for probe in probes:
        before = probe.input_ids[probe.positions]
        assert len(probe.input_ids) < length
        assert ((before == probe.targets - 1) | (before == 1)).all()


def test_masked_loss_and_accuracy_equal_those_of_transformers(tmp_path, records):
    torch = pytest.importorskip("torch")
    theirs = torch_folder(tmp_path, "modernbert")
    theirs.decoder.bias.data[tiny_tokenizer().convert_tokens_to_ids("Ġ")] += 2  # Some are right.
    theirs.save_pretrained(tmp_path)
    logits, targets = [], []
    for probe in MaskedLoss(records, mask_ratio=0.4, seed=3).probes(tiny_tokenizer(), 24):
        logits.append(theirs(torch.tensor(probe.input_ids)[None]).logits[0, probe.positions])
        targets += probe.targets.tolist()
    logits, targets = torch.cat(logits), torch.tensor(targets)
    found = fm.evaluate(tmp_path, "mlm", records, max_length=24, mask_ratio=0.4, seed=3, **ALONE)
    loss = torch.nn.functional.cross_entropy(logits, targets).item()
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert 0 < found["accuracy"] == (logits.argmax(-1) == targets).sum().item() / len(targets)


def test_masks_hide_the_asked_share_of_ordinary_tokens_and_follow_the_seed(records):
    tokenizer, restored = tiny_tokenizer(), []
    probes = list(MaskedLoss(records, mask_ratio=0.25).probes(tokenizer, 24))
    for ids, positions, targets in probes:
        assert (ids[0], ids[-1], len(ids) <= 24) == (1, 2, True)
        assert sorted(positions) == list(np.flatnonzero(ids == tokenizer.mask_token_id))
        assert len(positions) == max(round((len(ids) - 2) / 4), 1)
        ids[positions] = targets
        restored += ids[1:-1].tolist()
    assert tokenizer.decode(restored) == "".join(TEXTS)
    other = MaskedLoss(records, mask_ratio=0.25, seed=1).probes(tokenizer, 24)
    assert [set(each.positions) for each in other] != [set(each.positions) for each in probes]


@pytest.mark.parametrize(
    ("task", "family", "head"),
    [("perplexity", "gemma2", "causal-lm"), ("mlm", "ultrabert", "masked-lm")],
)
def test_scores_ignore_batch_size_order_and_devices(task, family, head, tmp_path, monkeypatch):
    tokenizer = tiny_tokenizer() if task == "mlm" else causal_tokenizer(bos=True)
    fm.LoadedModel(*tiny_model(family, head, vocab_size=64), tokenizer).save(tmp_path / "model")

    def loss(texts, **options):
        data = write_lines(tmp_path / "texts.jsonl", ({"text": text} for text in texts))
        return fm.evaluate(tmp_path / "model", task, data, max_length=32, **options)["loss"]

    expected = pytest.approx(loss(TEXTS, mesh=None), rel=1e-6)
    monkeypatch.setattr(log_probs, "_CPU_CHUNK", 4)
    mesh = make_mesh(replica=2, fsdp=2, tensor=2)
    assert loss(TEXTS[::-1], mesh=mesh, batch_tokens=256) == expected


def test_no_array_holds_the_logits_of_a_whole_batch():
    model, params = tiny_model("llama", "causal-lm")
    ids = np.ones((1, 1024), np.int32)
    trace = jax.make_jaxpr(lambda: log_probs._answer(model, 256, params, ids, ids, ids, ids, 4))
    assert f"256,{VOCAB_SIZE}]" in (program := str(trace()))
    assert f"1024,{VOCAB_SIZE}]" not in program


@pytest.mark.parametrize(
    ("task", "settings", "options", "message"),
    [
        ("perplexity", {}, {"stride": 33, "max_length": 32}, "stride must be from 1 to"),
        ("perplexity", {}, {"max_length": 1}, "no token to predict"),
        ("perplexity", {}, {"max_length": 10**6}, "max_length must be from 1 to"),
        ("perplexity", {"is_causal": False}, {}, "sees the tokens that follow"),
        ("perplexity", {"vocab_size": 9}, {}, "tokenizer is another model's"),
        ("mlm", {}, {}, "needs a masked-lm head"),
        ("mlm", {}, {"mask_ratio": 0}, "mask_ratio must be above 0"),
        ("mlm", {}, {"stride": 4}, "but not stride"),
        ("bleu", {}, {}, "task must be one of"),
    ],
)
def test_mistakes_are_named(task, settings, options, message, records):
    model = tiny_loaded("llama", "causal-lm", **settings)
    with pytest.raises(fm.UserError, match=message):
        fm.evaluate(model, task, records, **options)
