"""Published weights and the outside data. `pytest -s` prints the figures."""

import json
import shutil

import numpy as np
import pytest

import flaxmodels as fm
from benchmarks.peers import pytorch_eval
from tests.support.checkpoints import MODERNBERT, SMOLLM2, edit_json, published, ultrabert_tokenizer

pytestmark = pytest.mark.slow

_LOCAL_BASE = {"rope_parameters": {"sliding_attention": {"rope_theta": 10_100.0}}}


def cut_scifact(source, target, queries, others):
    """The first test queries, their abstracts, and the first of the other abstracts."""
    header, *lines = (source / "qrels/test.tsv").read_text().splitlines(keepends=True)
    kept = list(dict.fromkeys(line.split()[0] for line in lines))[:queries]
    lines = [line for line in lines if line.split()[0] in kept]
    judged = {line.split()[1] for line in lines}
    with (source / "corpus.jsonl").open("rb") as file:
        corpus = {json.loads(line)["_id"]: line for line in file}
    wanted = judged.union([name for name in corpus if name not in judged][:others])
    (target / "qrels").mkdir(parents=True)
    (target / "qrels/test.tsv").write_text("".join([header, *lines]))
    (target / "queries.jsonl").write_bytes((source / "queries.jsonl").read_bytes())
    (target / "corpus.jsonl").write_bytes(b"".join(corpus[x] for x in corpus if x in wanted))


@pytest.mark.parametrize(
    ("name", "weight_layer", "overrides"),
    [
        (MODERNBERT, 12, [({"local_attention": 130}, "layer 1"), (_LOCAL_BASE, "layer 1")]),
        (SMOLLM2, 11, [({"rope_theta": 101_000.0}, "layer 0")]),
    ],
)
def test_verify_passes_and_places_each_fault(name, weight_layer, overrides, tmp_path):
    pytest.importorskip("transformers")
    found = fm.verify(published(name), record=(trace := tmp_path / "trace"), mesh=None)
    print(name, "worst stage:", max(found.stages[:-2], key=lambda stage: stage.error))
    assert found.passed, found

    def first_departure(model, **options):
        found = fm.verify(model, trace, **options)
        print(options, next(stage for stage in found.stages if not stage.passed))
        return found.first_departure

    model = fm.load(name, dtype="float32")
    up = model.params["model"]["layers"]["mlp"]["up_proj"]
    up["kernel"] = up["kernel"].at[11, 100, 200].add(0.1)
    assert first_departure(model) == f"layer {weight_layer}"
    for override, stage in overrides:
        assert first_departure(name, mesh=None, **override) == stage


def test_smollm2_has_transformers_perplexity_on_wikitext(shared, tmp_path):
    pytest.importorskip("transformers")
    lines = (shared / "data/wikitext2/wiki.test.raw").read_bytes().splitlines(keepends=True)
    (file := tmp_path / "wiki.raw").write_bytes(b"".join(lines[:80]))
    options = {"max_length": 1024, "stride": 768}
    expected = pytorch_eval.perplexity(published(SMOLLM2), file, exact=True, **options)
    found = fm.evaluate(SMOLLM2, "perplexity", file, dtype="float32", mesh=None, **options)
    print(found, expected)
    assert len(found["revision"]) == 40
    assert found["perplexity"] == pytest.approx(expected["perplexity"], abs=1e-4)


def trained_embedder(folder, shared, corpus):
    """A small UltraBERT in UltraBERT-Embed's files, briefly taught to match titles to abstracts."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    shutil.copytree(
        shared / "reference/configs/UltraBERT-Embed-150M", folder, copy_function=shutil.copyfile
    )
    for each in (folder, folder / "1_Pooling"):
        each.chmod(0o755)
    (folder / "tokenizer.json").write_text(ultrabert_tokenizer().definition)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.UltrabertConfig(
        **shape, **heads, vocab_size=49_152, initializer_range=0.1
    )
    transformers.UltrabertModel(config).save_pretrained(folder)
    edit_json(folder / "1_Pooling/config.json", embedding_dimension=64)

    model, rng = SentenceTransformer(str(folder), device="cpu"), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)

    def embedded(texts):
        return torch.nn.functional.normalize(model(model.preprocess(texts))["sentence_embedding"])

    for _ in range(80):
        batch = rng.choice(corpus, 32, replace=False)
        titles = embedded([model.prompts["query"] + each["title"] for each in batch])
        abstracts = embedded([f"{each['title']} {each['text']}"[:200] for each in batch])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(20 * titles @ abstracts.T, torch.arange(32)).backward()
        optimizer.step()
    model[0].auto_model.save_pretrained(folder)
    return model.eval()


def test_scifact_in_ultrabert_embeds_files_scores_as_in_pytorch(shared, tmp_path):
    pytest.importorskip("pytrec_eval")
    cut_scifact(shared / "data/scifact", data := tmp_path / "cut", 300, 500)
    corpus = list(map(json.loads, (data / "corpus.jsonl").read_text().splitlines()))
    theirs = trained_embedder(folder := tmp_path / "model", shared, corpus)

    texts = [each["text"] for each in corpus[:50]]
    vectors = fm.pipeline("embedding", folder)(texts, prompt_name="query")
    print("embeddings differ by", difference := np.abs(vectors - theirs.encode_query(texts)).max())
    assert difference < 1e-4

    expected = pytorch_eval.retrieval(str(folder), data, 8)
    found = fm.evaluate(folder, "retrieval", data, mesh=None)
    print(found, expected)
    assert (found["counts"]["documents"], found["settings"]["pooling"]) == (783, "cls")
    assert found["ndcg@10"] > 0.03
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    on_all_devices = fm.evaluate(folder, "retrieval", data, batch_tokens=8 * 1024)
    assert {name: on_all_devices[name] for name in expected} == pytest.approx(expected, abs=1e-4)
