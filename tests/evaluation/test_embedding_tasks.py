"""Retrieval and similarity, against sentence-transformers, pytrec_eval and SciPy."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import flaxmodels as fm
from benchmarks.peers import pytorch_eval
from flaxmodels.evaluation import retrieval
from flaxmodels.evaluation.metrics import pearson, ranking_metrics, spearman
from tests.evaluation import samples
from tests.evaluation.samples import small_beir, write_beir, write_lines
from tests.support.checkpoints import edit_json, tiny_loaded, torch_folder

METRICS = ("ndcg@10", "recall@10", "recall@100", "mrr@10")
ALONE = {"mesh": None, "batch_tokens": 256}


def metrics(result):
    return {name: result[name] for name in METRICS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("sentence_transformers")
    torch_folder(folder := tmp_path_factory.mktemp("model"), "ultrabert", "none")
    samples.add_embedding_files(folder)
    return folder


@pytest.mark.parametrize("function", ["dot", "euclidean", "manhattan", "cosine"])
def test_both_tasks_equal_the_pytorch_route(function, folder, tmp_path):
    pytest.importorskip("pytrec_eval")
    from sentence_transformers import SentenceTransformer

    edit_json(folder / "config_sentence_transformers.json", similarity_fn_name=function)
    data = write_beir(tmp_path / "beir", *small_beir())
    expected = pytorch_eval.retrieval(str(folder), data, 32)
    found = fm.evaluate(folder, "retrieval", data, **ALONE)
    assert metrics(found) == pytest.approx(expected, abs=1e-9)
    assert 0 < found["ndcg@10"] < 1
    assert found["settings"]["prompt"] == samples.QUERY_PROMPT

    first, second, scores = samples.sentences(30), samples.sentences(30, 1), np.arange(30) % 6
    rows = [f"{a},{b},{score}\n" for a, b, score in zip(first, second, scores, strict=True)]
    (data := tmp_path / "pairs.csv").write_text("".join(["sentence1,sentence2,score\n", *rows]))
    model = SentenceTransformer(str(folder), device="cpu")
    theirs = model.similarity_pairwise(model.encode_query(first), model.encode_query(second))
    found = fm.evaluate(folder, "similarity", data, prompt_name="query", **ALONE)
    assert found["spearman"] == pytest.approx(stats.spearmanr(theirs, scores)[0], abs=1e-9)
    assert found["pearson"] == pytest.approx(stats.pearsonr(theirs, scores)[0], abs=1e-5)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.dictionaries(st.integers(0, 139), st.integers(0, 3), min_size=1), min_size=1))
def test_metrics_equal_those_of_trec_eval(judged):
    pytest.importorskip("pytrec_eval")
    qrels = {str(q): {str(d): gain for d, gain in row.items()} for q, row in enumerate(judged)}
    run = {query: {str(d): -float(d) for d in range(120)} for query in qrels}
    ranks = {(query, d): int(d) + 1 for query, row in run.items() for d in row}
    expected = pytorch_eval.trec_metrics(qrels, run)
    assert ranking_metrics(qrels, ranks) == pytest.approx(expected)


def test_ranks_ignore_batch_size_order_and_devices_even_among_copies(folder, tmp_path, monkeypatch):
    corpus, queries, qrels = small_beir()
    corpus |= {f"{initial}{n}": corpus[f"d{n}"] for initial in "ce" for n in range(12)}
    expected = fm.evaluate(
        folder, "retrieval", write_beir(tmp_path / "a", corpus, queries, qrels), **ALONE
    )
    backwards = (dict(reversed(each.items())) for each in (corpus, queries, qrels))
    monkeypatch.setattr(retrieval, "_LARGEST_BLOCK", 7)
    found = fm.evaluate(folder, "retrieval", write_beir(tmp_path / "b", *backwards))
    assert found["devices"].startswith(f"{jax.device_count()} ")
    assert metrics(found) == metrics(expected)


@pytest.mark.parametrize(
    ("others", "relevant", "reciprocal_rank", "recall"),
    [
        ({"a": "the cat"}, ["m"], 1, 1),
        ({"z": "the cat"}, ["m"], 1 / 2, 1),  # The greater id wins a tie.
        ({"q": "the cat"}, ["m"], 1, 1),  # The query is no answer to itself,
        ({"q": "the cat"}, ["q"], 1, 1),  # unless the qrels say so.
        ({}, ["m", "absent"], 1, 1 / 2),
    ],
)
def test_ties_self_matches_and_absent_documents(
    others, relevant, reciprocal_rank, recall, tmp_path, caplog
):
    corpus, qrels = {"m": "the cat", "x": "a dog", **others}, {"q": dict.fromkeys(relevant, 1)}
    data = write_beir(tmp_path, corpus, {"q": "the cat"}, qrels)
    found = fm.evaluate(tiny_loaded(), "retrieval", data)
    assert (found["mrr@10"], found["recall@10"]) == (reciprocal_rank, recall)
    assert ("lacks 1 relevant" in caplog.text) == ("absent" in relevant)


def test_retrievals_progress_has_a_total(tmp_path, capsys):
    data = write_beir(tmp_path / "beir", *small_beir())
    fm.evaluate(tiny_loaded(head="none"), "retrieval", data, progress=True, batch_tokens=256)
    totals = re.findall(r"\d+/(\S+) texts", capsys.readouterr().err)
    assert len(totals) >= 2
    assert "?" not in totals


def test_nan_embeddings_get_no_score(tmp_path):
    model = tiny_loaded()
    broken = dataclasses.replace(model, params=jax.tree.map(lambda x: x * np.nan, model.params))
    data = write_beir(tmp_path, {"d": "the cat"}, {"q": "the cat"}, {"q": {"d": 1}})
    with pytest.raises(fm.UserError, match="NaN"):
        fm.evaluate(broken, "retrieval", data)


def test_a_correlation_with_a_constant_is_undefined(tmp_path):
    assert np.isnan(
        [pearson([1, 1], [1, 2]), spearman([1, 2], [0.1, 0.1]), pearson([1], [2])]
    ).all()
    pairs = [{"text": text, "text_pair": text, "score": len(text)} for text in ("a", "the cat")]
    found = fm.evaluate(tiny_loaded(), "similarity", write_lines(tmp_path / "pairs.jsonl", pairs))
    assert found["spearman"] is found["pearson"] is None
