"""Both kinds of distillation against transformers with PyTorch's KL, and whole runs."""

import copy
import json
import logging
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.configs.run import ObjectiveConfig
from flaxmodels.configs.run_files import load_run_config
from flaxmodels.errors import UserError
from flaxmodels.sharding import make_mesh
from flaxmodels.train import TrainStep, prune, train
from flaxmodels.train.data.bpe import train_tokenizer
from flaxmodels.train.data.rows import Row
from flaxmodels.train.objectives import CausalLM, MaskedLM, SpecialTokens, vocabulary_loss
from flaxmodels.train.planning.random_batches import random_batch
from tests.support.helpers import VOCAB_SIZE, assert_close, tiny_model, tiny_torch_model
from tests.train import tiny

pytestmark = pytest.mark.usefixtures("quick_compile")

IDS = np.random.default_rng(0).integers(3, VOCAB_SIZE, (7, 16), np.int32)
ROWS = [Row(ids, np.ones_like(ids)) for ids in IDS]
WIDE = {"hidden_size": 48, "num_hidden_layers": 1, "seed": 1}


def ours_from(kind, student, teacher, folder, **settings):
    """The objective, the student's weights and the frozen ones, from two PyTorch models."""
    teacher.save_pretrained(folder)
    loaded = fm.load(student.state_dict(), config=student.config, attention="reference")
    name = "mlm" if kind is MaskedLM else "clm"
    config = ObjectiveConfig(name, teacher=str(folder), **settings)
    objective = kind(config, loaded.model, SpecialTokens())
    return objective, objective.init(None, loaded.params), {"teacher": fm.load(folder).params}


def divergence(student_logits, teacher_logits, temperature=1.0):
    import torch

    own, wanted = (x.div(temperature).log_softmax(-1) for x in (student_logits, teacher_logits))
    kl = torch.nn.functional.kl_div(own, wanted.detach(), reduction="batchmean", log_target=True)
    return temperature**2 * kl


def test_low_ratio_rows_learn_from_the_teacher_and_high_ones_from_the_text(tmp_path):
    torch = pytest.importorskip("torch")
    student = tiny_torch_model("ultrabert", num_hidden_layers=1)
    teacher = tiny_torch_model("modernbert", **WIDE)
    objective, params, frozen = ours_from(
        MaskedLM, student, teacher, tmp_path, mask_ratios=(0.2, 0.5), row_shares=(2, 1)
    )
    # Rows 2 and 5 of the stream are half masked. Starting at 2 leaves the teacher a spare row.
    sums, weights, gradients = tiny.gradients(objective, params, frozen, ROWS, first=2)

    examples = tiny.examples(objective, ROWS, first=2)
    masked = torch.tensor(np.stack([each.row.input_ids for each in examples])).long()
    labels = torch.tensor(IDS).long().where(masked == SpecialTokens().mask_id, -100)
    low = torch.arange(7) % 3 != 0
    second = copy.deepcopy(student)
    second.model = student.model
    own, at = student(masked[low], labels=labels[low]), labels[low] != -100
    kl = divergence(own.logits[at], teacher(masked[low]).logits[at])
    loss = 2 / 3 * kl + second(masked[~low], labels=labels[~low]).loss / 3
    loss.backward()

    assert_close(objective.total(sums, weights), loss)
    assert_close(sums["divergence"] / weights["divergence"], kl)
    assert_close(sums["cross_entropy"] / weights["cross_entropy"], own.loss)
    expected = tiny.torch_gradients(second)
    heads = {"mask_50": {name: expected[name] for name in ("head", "decoder")}}
    jax.tree.map(assert_close, gradients, tiny.torch_gradients(student) | {"auxiliary": heads})


def test_a_causal_student_learns_the_teachers_next_token_distribution(tmp_path):
    torch = pytest.importorskip("torch")
    student = tiny_torch_model("gemma2", "causal-lm", num_hidden_layers=1)
    teacher = tiny_torch_model("gemma2", "causal-lm", final_logit_softcapping=2.0, **WIDE)
    objective, params, frozen = ours_from(
        CausalLM, student, teacher, tmp_path, teacher_share=0.75, teacher_temperature=2.0
    )
    sums, weights, gradients = tiny.gradients(objective, params, frozen, ROWS)

    ids = torch.tensor(IDS).long()
    own = student(ids, labels=ids)
    logits = (each.logits[:, :-1].flatten(0, 1) for each in (own, teacher(ids)))
    loss = 0.75 * divergence(*logits, temperature=2.0) + 0.25 * own.loss
    loss.backward()
    assert_close(objective.total(sums, weights), loss)
    jax.tree.map(assert_close, gradients, tiny.torch_gradients(student))


def saved_teacher(folder, family="ultrabert", head="masked-lm", tokenizer=None, **settings):
    model, params = tiny_model(family, head, **WIDE | {"vocab_size": 300} | settings)
    if "decoder" in params:
        params["decoder"]["embedding"] *= 6  # A nearly uniform teacher has nothing to teach.
    fm.LoadedModel(model, params, tokenizer or tiny.tokenizer()).save(folder)
    return str(folder)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return saved_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.mark.parametrize(("preset", "matmuls"), [("tiny-mlm", 4 + 3), ("tiny-clm", 4)])
def test_neither_models_logits_are_ever_whole(tmp_path, preset, matmuls):
    model = "model: {vocab_size: 50001, hidden_size: 48, num_hidden_layers: 1}"
    (tmp_path / "teacher.yaml").write_text(f"base: {preset}\n{model}")
    sizes = {"model.vocab_size": 50_001, "batch_size": 80, "data.length": 2048}
    sizes |= {"model.num_hidden_layers": 1, "objective.teacher": tmp_path / "teacher.yaml"}
    ratios = {"objective.mask_ratios": [0.05, 0.5]} if preset == "tiny-mlm" else {}
    config = load_run_config(preset, sizes | ratios | {"optimizer.name": "adamw"})
    text = TrainStep(config, make_mesh(devices=jax.devices()[:1])).lower().as_text()
    shapes = re.findall(r"tensor<((?:\d+x)*50001x(?:\d+x)*)", text)
    largest = max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)
    assert largest < 1.01 * vocabulary_loss.CHUNK_LOGITS < 0.5 * 0.04 * 80 * 2048 * 50_001
    assert len(re.findall(r"dot_general.*50001", text)) == matmuls


def test_the_teacher_is_sharded_and_the_loss_the_same_on_a_mesh(teacher):
    def first_step(mesh, accumulation):
        config = tiny.tiny_config({"objective.teacher": teacher, "accumulation": accumulation})
        step = TrainStep(config, mesh)
        state, metrics = step(step.init_state(), random_batch(config, step.objective, step.layout))
        return state, [metrics["loss"], metrics["gradient_norm"]]

    _, expected = first_step(make_mesh(devices=jax.devices()[:1]), 1)
    state, found = first_step(make_mesh(replica=2, fsdp=2, tensor=2), 2)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    kernel = state.frozen["teacher"]["model"]["layers"]["mlp"]["up_proj"]["kernel"]
    assert kernel.addressable_shards[0].data.size == kernel.size // 4
    tiny.assert_identical(jax.device_get(state.frozen["teacher"]), fm.load(teacher).params)


@pytest.mark.slow
@pytest.mark.usefixtures("cached_compilations")
def test_a_pruned_student_nears_its_teacher_and_resumes_exactly(tmp_path, teacher, corpus_file):
    prune(teacher, corpus_file, hidden_size=16, head_dim=6, length=16).save(tmp_path / "pruned")
    settings = {key: value for key, value in tiny.SETTINGS.items() if not key.startswith("model")}
    settings |= {"init": tmp_path / "pruned", "objective.teacher": teacher, "eval.every": 2}
    settings |= {"data.train": corpus_file, "data.holdout": 0.1, "checkpoint.every": 10}
    train("tiny-mlm", settings | {"out": tmp_path / "whole"})
    settings["objective.teacher"] = edited = shutil.copytree(teacher, tmp_path / "edited")
    train("tiny-mlm", settings | {"out": tmp_path / "broken", "stop_at": 4})
    config = fm.load(teacher).config.replace(hidden_act="relu", rms_norm_eps=0.5)
    (edited / "config.json").write_text(json.dumps(config.to_dict()))
    train("tiny-mlm", settings | {"out": tmp_path / "broken"})
    assert tiny.exported_bytes(tmp_path / "whole") == tiny.exported_bytes(tmp_path / "broken")

    first, *_, last = (x for x in tiny.read_metrics(tmp_path / "whole") if "eval_loss" in x)
    assert last["eval_divergence"] < 0.8 * first["eval_divergence"]
    assert last["loss_mask_20"] == last["divergence"]
    assert last["eval_loss_mask_20"] == last["eval_cross_entropy"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": "none"}, "needs a trained masked-lm head, but .* has UltrabertModel"),
        ({"family": "llama", "head": "causal-lm"}, "has LlamaForCausalLM"),
        ({"max_position_embeddings": 8}, "above the teacher's max_position_embeddings"),
        ({"tokenizer": train_tokenizer(["other words"] * 2, 300)}, "its id 259 is"),
        ({"vocab_size": 290}, "vocab_size is 290"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(tmp_path, corpus_file, settings, message):
    tiny.tokenizer().save(tmp_path / "tokenizer")
    run = {"out": tmp_path / "run", "data.train": corpus_file, "tokenizer": tmp_path / "tokenizer"}
    teacher = saved_teacher(tmp_path / "teacher", **settings)
    with pytest.raises(UserError, match=message):
        train(tiny.tiny_config(run | {"objective.teacher": teacher}))


def test_a_teacher_from_before_the_long_stage_is_questioned(teacher, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("flaxmodels"), "propagate", True)
    config = tiny.tiny_config({"objective.teacher": teacher})
    student = fm.load(teacher).config
    MaskedLM.fitted(config, student, tiny.tokenizer(), [])
    assert "RoPE base" not in caplog.text
    raised = student.replace(rope_parameters={"full_attention": {"rope_theta": 1e7}})
    MaskedLM.fitted(config, raised, tiny.tokenizer(), [])
    assert "below the student's 10,000,000" in caplog.text


@pytest.mark.slow
def test_the_miniature_experiment_runs(shared, tmp_path):
    pytest.importorskip("matplotlib")
    options = f"--data={shared / 'data'}", f"--out={tmp_path}", "--scale=0.001"
    command = [sys.executable, "-m", "benchmarks.miniature", *options]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    teacher, *students = json.loads((tmp_path / "results.json").read_text()).values()
    assert len({(each["parameters"], max(map(int, each["curve"]))) for each in students}) == 1
    assert students[0]["parameters"] < teacher["parameters"]
    assert "Pruned and distilled" in (tmp_path / "curves.svg").read_text()
