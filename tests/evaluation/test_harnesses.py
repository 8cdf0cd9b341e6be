"""The real MTEB and lm-evaluation-harness drive our models, and score them as PyTorch's."""

import json
import subprocess
import sys

import jax
import pytest

import flaxmodels as fm
from tests.evaluation import samples
from tests.evaluation.samples import causal_tokenizer, sentences, write_lines
from tests.support.checkpoints import SMOLLM2, published, torch_folder

pytestmark = pytest.mark.slow

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}.\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def mteb_tasks():
    """Two of MTEB's own tasks, with local data in place of their downloads."""
    import mteb
    from datasets import Dataset, DatasetDict

    corpus, queries, qrels = samples.small_beir()
    retrieval, pairs = mteb.get_task("SciFact"), mteb.get_task("STS12")
    split = {
        name: Dataset.from_dict({"id": list(texts), "text": list(texts.values())})
        for name, texts in {"corpus": corpus, "queries": queries}.items()
    }
    retrieval.dataset = {"default": {"test": split | {"relevant_docs": qrels, "top_ranked": None}}}
    columns = {"sentence1": sentences(30), "sentence2": sentences(30, 1)}
    scores = {"score": [n % 6 for n in range(30)]}
    pairs.dataset = DatasetDict(test=Dataset.from_dict(columns | scores))
    retrieval.data_loaded = pairs.data_loaded = True
    return [retrieval, pairs]


def test_mteb_scores_as_with_sentence_transformers(tmp_path):
    mteb = pytest.importorskip("mteb")
    from flaxmodels.evaluation.mteb import Encoder

    cache = mteb.ResultCache(tmp_path / "results")

    def scores(model, cache=cache):
        results = mteb.evaluate(model, mteb_tasks(), cache=cache, co2_tracker=False)
        return {
            (result.task_name, name): value
            for result in results.task_results
            for name, value in result.scores["test"][0].items()
            if isinstance(value, float) and not name.startswith("nauc")
        }

    torch_folder(folder := tmp_path / "model", "ultrabert", "none")
    expected = scores(samples.add_embedding_files(folder), cache=None)
    found = scores(Encoder(folder, mesh=None))
    assert found == pytest.approx(expected, abs=1e-4)
    assert 0 < found["SciFact", "ndcg_at_10"] < 1
    assert found["STS12", "cosine_spearman"] != 0

    # MTEB's cache of results must not take another model or setting for this one.
    assert scores(Encoder(folder, mesh=None, prompts={"STS": "the sun: "})) != found
    torch_folder(folder, "ultrabert", "none", seed=1)
    assert scores(Encoder(folder, mesh=None)) != found


def lm_eval_tasks(folder, questions, texts):
    """The names of a task of each kind, whose files are written to `folder`."""
    asking = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    tasks = {
        "choose": asking | {"output_type": "multiple_choice", "gen_prefix": "the answer is"},
        "roll": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_text": "question",
            "doc_to_target": "{{choices[answer]}}",
            "generation_kwargs": {"until": [".", "s"], "max_gen_toks": 8},
        },
    }
    folder.mkdir()
    for name, task in tasks.items():
        records = [{"text": text} for text in texts] if name == "roll" else questions
        file = write_lines(folder / f"{name}.jsonl", records)
        data = {"data_files": {"test": str(file)}, "cache_dir": str(folder / "cache")}
        task |= {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return list(tasks)


def assert_lm_eval_agrees(name, folder, tasks, max_length, theirs=(), **options):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from flaxmodels.evaluation.lm_eval import LanguageModel

    def outcome(model):
        manager = TaskManager(include_path=str(folder), include_defaults=False)
        run = lm_eval.simple_evaluate(
            model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
        )
        replies = {task: [each["resps"] for each in run["samples"][task]] for task in tasks}
        return {"scores": run["results"], "replies": replies}

    def compare(ours, theirs):
        assert ours == (pytest.approx(theirs, rel=1e-4) if isinstance(theirs, float) else theirs)

    shared = {"dtype": "float32", "max_length": max_length}
    expected = outcome(HFLM(str(name), device="cpu", **shared, **dict(theirs)))
    found = outcome(LanguageModel(name, mesh=None, **shared))
    jax.tree.map(compare, found, expected)
    return found


def tiny_questions():
    choices = [["a", "b", "the"], ["the cat", "a dog", "rain on us"]]
    return [
        {"question": text, "choices": choices[n % 2], "answer": n % 3}
        for n, text in enumerate(sentences(12, longest=14))
    ]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_lm_eval_scores_as_with_transformers(family, chat, tmp_path):
    pytest.importorskip("lm_eval")
    tokenizer = causal_tokenizer(bos=family == "gemma2", chat_template=_TEMPLATE)
    size = {"vocab_size": len(tokenizer)}
    torch_folder(model := tmp_path / "model", family, "causal-lm", tokenizer, **size)
    tasks = lm_eval_tasks(tmp_path / "tasks", tiny_questions(), sentences(3, longest=60))
    eager = {"attn_implementation": "eager"}
    if family == "gemma2":  # With a BOS of the tokenizer's, the harness rolls over a text with two.
        tasks.remove("roll")
        once = eager | {"add_bos_token": False}
        assert_lm_eval_agrees(model, tmp_path / "tasks", ["roll"], 40, once)
    found = assert_lm_eval_agrees(
        model, tmp_path / "tasks", tasks, 40, eager, apply_chat_template=chat
    )
    assert 0 < found["scores"]["choose"]["acc,none"] < 1
    assert any(jax.tree.leaves(found["replies"]["write"]))


def test_lm_eval_scores_smollm2_as_with_transformers(tmp_path, shared):
    pytest.importorskip("lm_eval")
    capitals = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Ethiopia": "Addis Ababa"}
    questions = [
        {"question": f"The capital of {land} is", "choices": [*capitals.values()], "answer": n}
        for n, land in enumerate(capitals)
    ]
    text = (shared / "data/wikitext2/wiki.test.raw").read_text()[:1500]
    tasks = lm_eval_tasks(tmp_path / "tasks", questions, [text])
    found = assert_lm_eval_agrees(published(SMOLLM2), tmp_path / "tasks", tasks, 128)
    print(found["scores"])
    assert found["scores"]["choose"]["acc,none"] > 0


def test_the_harness_command_knows_our_model(tmp_path):
    pytest.importorskip("lm_eval")
    torch_folder(model := tmp_path / "model", "llama", "causal-lm", causal_tokenizer(bos=False))
    lm_eval_tasks(tmp_path / "tasks", tiny_questions(), ["the cat"])
    command = [sys.executable, "-m", "flaxmodels.evaluation.lm_eval", "run", "--model=flaxmodels"]
    task, output = tmp_path / "tasks/roll.yaml", tmp_path / "out"
    options = f"--model_args=pretrained={model}", f"--tasks={task}", f"--output_path={output}"
    subprocess.run([*command, *options], check=True, cwd=tmp_path)
    (file,) = output.rglob("results*.json")
    data = write_lines(tmp_path / "text.jsonl", [{"text": "[CLS]the cat"}])
    ours = fm.evaluate(model, "perplexity", data, mesh=None)
    per_word = ours["perplexity"] ** (ours["counts"]["tokens"] / 2)
    found = json.loads(file.read_text())["results"]["roll"]["word_perplexity,none"]
    assert found == pytest.approx(per_word, rel=1e-4)
