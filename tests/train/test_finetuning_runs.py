"""Whole fine-tuning runs: epochs, the best step, resuming, and run folders of earlier releases."""

import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import flaxmodels as fm
from flaxmodels.configs.run_files import load_run_config, to_yaml
from flaxmodels.train import train
from flaxmodels.train.objectives import OBJECTIVES
from flaxmodels.train.run import checkpoints
from flaxmodels.train.run.best import Best
from flaxmodels.train.run.folder import RunFolder
from tests.support.checkpoints import run_command, tiny_loaded
from tests.support.helpers import assert_close
from tests.train.tiny import exported_bytes, losses, read_metrics
from tests.train.tuning import tuning_config, words, write_records

pytestmark = pytest.mark.usefixtures("quick_compile", "cached_compilations")


class Scripted(OBJECTIVES["embed"]):
    """Its `merit` at each evaluation is given. It checks that predictions meet their examples."""

    best = "merit"
    merits = iter(())

    def evaluate(self, params, frozen, batches):
        sums, _ = super().evaluate(params, frozen, batches)
        return sums, {"size": batches["lengths"].sum(axis=-1)}

    def metrics(self, examples, predictions):
        assert (
            predictions["size"].tolist() == [each.size for each in examples] and len(examples) == 10
        )
        return {"merit": next(self.merits)}


def scripted(*merits):
    Scripted.merits = iter(merits)
    return mock.patch.dict(OBJECTIVES, embed=Scripted)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Four epochs of three steps, with dropout."""
    folder, rng = tmp_path_factory.mktemp("tuning"), np.random.default_rng(0)
    tiny_loaded("modernbert", num_hidden_layers=1, mlp_dropout=0.2).save(folder / "init")
    records = [{"query": words(rng, 9), "answer": words(rng, 20)} for _ in range(30)]
    settings = {"steps": None, "epochs": 4, "data.holdout": 0.34, "data.columns.positive": "answer"}
    data = write_records(folder / "pairs.jsonl", records)
    return tuning_config("embed", folder / "init", data, {"out": folder / "run", **settings})


def kept(out):
    return checkpoints.kept_steps(RunFolder(out).checkpoints)


def test_the_best_step_is_exported_whatever_was_stopped_or_pruned(config, tmp_path, capsys):
    with scripted(0.1, 0.9, 0.8, 0.3):
        result = train(config)
    assert [x["step"] for x in read_metrics(config.out) if "eval_merit" in x] == [3, 6, 9, 12]
    assert (result.step, result.best["step"], result.best["eval_merit"]) == (12, 6, 0.9)
    assert kept(config.out) == [6, 12]

    (file := tmp_path / "run.yaml").write_text(to_yaml(config))
    out = tmp_path / "run"
    with scripted(0.1, 0.9, 1.0, 0.8, 0.3):
        train(file, {"out": out, "stop_at": 6})
        at_the_best = exported_bytes(out)
        train(file, {"out": out, "stop_at": 7})  # Its 1.0 is not one of the run's own.
        status, printed, _ = run_command(capsys, "train", file, f"out={out}", "--json")
    assert status == 0 and json.loads(printed)["best"] == result.best
    assert losses(out) == losses(config.out)
    assert at_the_best == exported_bytes(out) == exported_bytes(config.out)

    assert train(file, {"out": out, "eval.best": "last"}).best is None
    assert exported_bytes(out) != at_the_best


@pytest.mark.parametrize(
    ("measure", "values", "step"),
    [("f1", [0, 0, 0], 1), ("f1", [1, 2, 3], 2), ("cross_entropy", [1, 2, 3], 0)],
)
def test_a_measure_has_its_direction_and_the_loss_decides_a_tie(measure, values, step):
    best = Best(f"eval_{measure}")
    best.consider(
        checkpoints.CheckpointMetadata(
            at, 0, [], {}, held_out={best.measure: value, "eval_loss": loss}
        )
        for at, (value, loss) in enumerate(zip(values, [0.9, 0.5, 0.7], strict=True))
    )
    assert best.metadata.step == step


@pytest.mark.slow
def test_an_unknown_measure_is_named_and_the_run_is_saved(config, tmp_path):
    with pytest.raises(fm.UserError, match=r"one of loss, accuracy, .*not f1"):
        train(config, {"out": tmp_path, "eval.best": "f1"})
    assert kept(tmp_path) == [3]
    result = train(config, {"out": tmp_path, "eval.best": "loss"})
    evaluated = [x["eval_loss"] for x in read_metrics(tmp_path) if "eval_loss" in x]
    assert result.best["eval_loss"] == min(evaluated)


def test_changed_records_do_not_resume(config, tmp_path):
    data = shutil.copy(config.data.train, tmp_path)
    config = load_run_config(config, {"out": tmp_path / "run", "data.train": data, "stop_at": 1})
    with scripted(0.5):
        train(config)
    Path(data).write_text(Path(data).read_text().replace("b", "c", 1))
    with pytest.raises(fm.UserError, match="have changed since the run began"):
        train(config, {"stop_at": 2})
    assert kept(config.out) == [1]


def test_a_run_inside_its_data_folder_is_refused(config, tmp_path):
    shutil.copy(config.data.train, tmp_path)
    with pytest.raises(fm.UserError, match="would be read as data"):
        train(config, {"data.train": tmp_path, "out": tmp_path / "run"})


@pytest.mark.slow
def test_a_branch_of_a_lora_run_keeps_its_base(config, tmp_path):
    config = load_run_config(
        config, {"lora.rank": 2, "eval.best": "last", "checkpoint.keep_every": 6}
    )
    train(config, {"out": tmp_path / "a"})
    train(config, {"out": tmp_path / "b", "branch": tmp_path / "a/checkpoints/6"})
    assert exported_bytes(tmp_path / "a") == exported_bytes(tmp_path / "b")
    shutil.rmtree(tmp_path / "b/export")
    with pytest.raises(fm.UserError, match="stop_at=12 makes one"):
        fm.load(tmp_path / "b")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.beta": 0.5}, "objective.beta is a setting of dpo, not embed"),
        ({"lora.export": "adapter"}, "need lora.rank"),
        ({"lora.rank": 2, "init": None}, "LoRA needs init"),
        ({"eval.best": "loss", "data.holdout": 0}, "needs data.eval"),
        ({"data.columns.positive": "reply"}, "reply"),
        ({"data.text_field": "query"}, "set data.columns.ROLE=query"),
        ({"init": None, "model.model_type": "ultrabert"}, "Set init"),
    ],
)
def test_a_mistake_is_named_before_any_step(config, tmp_path, settings, message):
    with pytest.raises(fm.UserError, match=message):
        train(config, {"out": tmp_path, **settings})


def test_a_run_folder_of_version_1_resumes(tmp_path):
    """The release that wrote it made steps 3 and 4 too, on 1 device, and exported `expected`."""
    with tarfile.open(Path(__file__).with_name("run-version-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = read_metrics(out := tmp_path / "run")
    assert kept(out) == [2]
    train(out / "config.yaml", {"out": out})
    for ours, theirs in zip(read_metrics(out), expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in (name for name in theirs if "loss" in name or name == "gradient_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5)
    weights = (
        load_file(out / "export/model.safetensors"),
        load_file(tmp_path / "expected.safetensors"),
    )
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-4), *weights)
