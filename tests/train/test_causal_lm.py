"""Causal-LM pretraining against transformers, and a run from its preset to generation."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxmodels as fm
from flaxmodels.configs.run import ObjectiveConfig
from flaxmodels.configs.run_files import load_run_config
from flaxmodels.errors import UserError
from flaxmodels.train import train
from flaxmodels.train.data.rows import Row
from flaxmodels.train.objectives import CausalLM, SpecialTokens
from tests.support.helpers import VOCAB_SIZE, assert_close, tiny_model, tiny_torch_model
from tests.train import tiny

pytestmark = pytest.mark.usefixtures("quick_compile")

BOS, EOS = 1, 2


def objective_of(model):
    return CausalLM(ObjectiveConfig("clm"), model, SpecialTokens())


def packed(documents, length):
    ids = np.concatenate(documents)
    segments = np.repeat(np.arange(len(documents)) + 1, list(map(len, documents)))
    return Row(*(np.int32(np.pad(x, (0, length - len(x)))) for x in (ids, segments)))


def document(size, seed):
    return [BOS, *np.random.default_rng(seed).integers(3, VOCAB_SIZE, size - 1)]


@pytest.fixture(scope="module")
def objective():
    return objective_of(tiny_model("llama", "causal-lm", eos_token_id=[EOS, 7])[0])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=5),
    padding=st.integers(0, 2),
    has_eos=st.booleans(),
)
def test_no_target_crosses_a_join(objective, sizes, padding, has_eos):
    documents = [document(size, seed) + [EOS] * has_eos for seed, size in enumerate(sizes)]
    row = packed(documents, sum(map(len, documents)) + padding)
    expected = [label for each in documents for label in (*each[1:], -100 if has_eos else EOS)]
    expected[-1:] = [-100] * (1 + padding)  # The row may have cut its last document.
    assert objective.example(row, 0, None).labels.tolist() == expected


@pytest.mark.parametrize(
    "family",
    ["gemma2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma3_text", "llama"))],
)
def test_packed_documents_give_the_loss_and_gradients_of_lone_ones_in_transformers(family):
    torch = pytest.importorskip("torch")
    reference = tiny_torch_model(family, "causal-lm", num_hidden_layers=2)
    rows = [[document(5, 0), document(7, 1), document(12, 2)], [document(21, 3)]]
    texts = [[*each, EOS][: len(each) + (each is not row[-1])] for row in rows for each in row]
    targets = sum(len(text) - 1 for text in texts)
    ids = [torch.tensor([text]) for text in texts]
    loss = sum(reference(x, labels=x, num_items_in_batch=targets).loss for x in ids)
    loss.backward()

    loaded = fm.load(reference.state_dict(), config=reference.config)
    sums, weights, gradients = tiny.gradients(
        objective_of(loaded.model), loaded.params, {}, [packed(row, 24) for row in rows]
    )
    assert weights == {"next_token": targets}
    assert_close(sums["next_token"] / targets, loss)
    jax.tree.map(assert_close, gradients, tiny.torch_gradients(reference))


def test_tiny_clm_learns_and_its_export_generates_in_transformers(tmp_path, corpus_file):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"model.vocab_size": 300, "model.hidden_size": 32, "model.intermediate_size": 32}
    run = {"out": tmp_path, "data.train": corpus_file, "data.length": 16, "steps": 40}
    speed = {"optimizer.name": "adamw", "optimizer.warmup_steps": 3, "attention": "reference"}
    result = train("tiny-clm", sizes | run | speed | {"optimizer.learning_rate": 2e-2})
    assert result.metrics["eval_loss"] < 0.4 * result.metrics["unigram_loss"]

    model = transformers.AutoModelForCausalLM.from_pretrained(result.export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.export)
    with torch.no_grad():
        ids = model.generate(**tokenizer("the quick", return_tensors="pt"), max_new_tokens=5)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "the quick fox jumps over a lazy"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"model.use_bidirectional_attention": True}, "would read its targets"),
        ({"objective.mask_ratios": [0.1]}, "a setting of mlm, not clm"),
        ({"objective.name": "mlm"}, "For gemma2, head is one of"),
    ],
)
def test_a_run_that_cannot_work_is_refused(tmp_path, corpus_file, setting, message):
    run = {"out": tmp_path, "data.train": corpus_file, "model.vocab_size": 300}
    with pytest.raises(UserError, match=message):
        train(load_run_config("tiny-clm", run | setting))
