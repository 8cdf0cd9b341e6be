import copy
import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from flaxmodels.configs import objectives
from flaxmodels.configs.run import ObjectiveConfig, OptimizerConfig, RunConfig
from flaxmodels.configs.run_files import load_run_config, presets, to_yaml
from flaxmodels.errors import UserError
from tests.support.fuzzing import altered, capped, damaged, fuzz, odd_values

BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 30)}]}}\n" for n in range(1, 7)
)


@pytest.mark.parametrize("name", presets())
def test_a_resolved_config_reads_back_the_same(tmp_path, name):
    config = load_run_config(
        name, ["out=007", "data.train={a.txt: 2, b/c.d: 1e-1}", "log.profile=[2, 3]"]
    )
    assert config.out == "007" and config.data.train == {"a.txt": 2, "b/c.d": 0.1}
    (tmp_path / "run.yaml").write_text(to_yaml(config))
    assert load_run_config(tmp_path / "run.yaml") == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_lies_over_its_base(tmp_path, encoding):
    (tmp_path / "first.yaml").write_text("base: tiny-mlm\nmesh:\ndata: {train: {a: 1, b: 2}}")
    text = (
        "base: first.yaml\r\nepochs: 2\r\nmodel:\r\n  rms_norm_eps: 1e-5\r\ndata.train: {c: 1}\r\n"
    )
    (tmp_path / "second.yaml").write_bytes(text.encode(encoding))
    config = load_run_config(tmp_path / "second.yaml", ["optimizer.learning_rate=3e-4"])
    assert (config.steps, config.epochs, config.data.train) == (None, 2, {"c": 1})
    assert (config.model["rms_norm_eps"], config.model["model_type"]) == (1e-5, "ultrabert")
    assert (config.optimizer.learning_rate, config.optimizer.name) == (3e-4, "muon")


def test_weights_to_start_from_replace_the_presets_model_but_not_a_stages_changes():
    config = load_run_config("ultrabert-150m", ["init=weights", "model.attention_dropout=0.1"])
    assert (config.model, config.tokenizer) == ({"attention_dropout": 0.1}, None)
    raised = {"rope_parameters": {"full_attention": {"rope_theta": 2_560_000}}}
    for start in ("init=weights", "branch=run"):
        assert load_run_config("ultrabert-380m-32k", [start]).model == raised


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("stepz=3", "no setting stepz. Did you mean steps"),
        ("learning_rate=1", "Did you mean optimizer.learning_rate"),
        ("mesh=8", "Did you mean mesh.replica or"),
        ("steps", "written key=value"),
        ("steps=many", "steps = 'many': Input should be a valid integer"),
        ("steps=0", "steps = '0': Input should be greater than 0"),
        ("steps=null", "one of steps and epochs"),
        ("dtype=float16", "dtype = 'float16': Input should be 'float32' or 'bfloat16'"),
        (
            "optimizer.learning_rate=nan",
            "optimizer.learning_rate = 'nan': Input should be a finite",
        ),
        ("objective.mask_ratios=[0.5, 0.1]", "mask_ratios = .*should be rising"),
        ("objective.mask_ratios=[0.1, 0.2, 0.3]", "row_shares must be a count"),
        ("data.train={a: 0}", "data.train.a = 0: Input should be a finite weight above 0"),
        ("data.train=[a", "data.train is not valid YAML"),
        ("accumulation=5", "must divide batch_size"),
        ("cluster.processes=2", "need distributed=true"),
        ("cluster.coordinator=localhost:99999", "cluster.coordinator = .*should be HOST:PORT"),
        ("batch_size=1000000000000", "batch_size = .*less than or equal to 1048576"),
        ("optimizer.weight_decay=inf", "weight_decay = 'inf': Input should be less than"),
        ("data.holdout=1e-320", "data.holdout = .*should be 0, or 1e-12 to"),
        ("model.x=!!set {a}", "must hold text, numbers or lists, not set"),
        ("out=a\0b", "holds a NUL"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        load_run_config("tiny-mlm", [setting])


def test_a_config_built_in_python_is_checked_like_a_file(tmp_path):
    with pytest.raises(UserError, match=r"optimizer\.beta1 = 1: Input should be less than 1"):
        OptimizerConfig(beta1=1)
    with pytest.raises(UserError, match="dtype = 'half': Input should be 'float32' or"):
        RunConfig(steps=1, dtype="half")
    with pytest.raises(UserError, match=r"objective\.beta is a setting of dpo, not sft"):
        ObjectiveConfig("sft", beta=1)
    config = RunConfig(out=tmp_path, steps=np.int64(2), objective=ObjectiveConfig("dpo", beta=1))
    assert (config.out, config.objective.beta) == (str(tmp_path), 1)
    assert load_run_config(config) == config == copy.deepcopy(config)
    unknown = ObjectiveConfig("later")
    assert copy.deepcopy(unknown) == unknown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: run.yaml", "its own base"),
        ("base: tiny", "nor a preset: .*tiny-mlm, "),
        ("- steps", "key: value"),
        ("steps: !!python/name:os.system", "not valid YAML"),
        ("steps: !!bool many", "not valid YAML"),
        ("data: {train: a}\ndata: {length: 8}", "line 2 sets data again"),
        ("model: &self {x: *self}", "too deeply nested"),
        pytest.param(BOMB, "too large", id="aliases"),
        pytest.param("steps: " + "[" * 600, "not valid YAML", id="brackets"),
        pytest.param("#" * (17 << 20), "too large for a run's config", id="data"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_run_config(tmp_path / "run.yaml")


def test_aliases_dates_and_pythons_own_types_are_taken(tmp_path):
    text = "base: tiny-mlm\nout: 2027-01-02\ncheckpoint: &often {every: 5}\neval: {<<: *often}"
    (tmp_path / "run.yaml").write_text(text)
    settings = {"data.train": [tmp_path / "a"], "model.hidden_size": np.int64(48)}
    config = load_run_config(tmp_path / "run.yaml", settings)
    assert (config.out, config.eval.every) == ("2027-01-02", 5)
    stored = json.loads(json.dumps(config.flat()))
    assert (stored["data.train"], stored["model.hidden_size"]) == ([str(tmp_path / "a")], 48)


WHOLE = load_run_config("tiny-mlm", {"data.train": {"a": 1, "b": 2}})
TEXT = to_yaml(WHOLE).encode()
PIECES = [b"&a ", b"*a", b"<<: ", b"!!int ", b"!!binary ", b"? ", b"\nbase: ", b"[", b"{", b".nan"]


@fuzz(40)
@given(
    damaged(TEXT, PIECES)
    | altered({"base": "finetune", **yaml.safe_load(TEXT)}).map(yaml.dump).map(str.encode),
    st.dictionaries(st.sampled_from([*WHOLE.flat(), "data", "model"]), odd_values, max_size=1),
    st.booleans(),
)
def test_any_config_is_refused_or_can_be_stored(tmp_path, text, settings, as_text):
    (file := tmp_path / "run.yaml").write_bytes(text)
    config = None
    with capped():
        config = load_run_config(
            file, [f"{key}={value}" for key, value in settings.items()] if as_text else settings
        )
    if config:
        file.write_text(to_yaml(config))
        assert json.dumps(load_run_config(file).flat()) == json.dumps(config.flat())


@dataclasses.dataclass(frozen=True)
class OwnSettings(ObjectiveConfig):
    temperature: float = 2.0
    weights: dict[str, float] = dataclasses.field(default_factory=dict)


def test_an_objective_of_ones_own_keeps_its_defaults_and_its_mappings(monkeypatch, tmp_path):
    monkeypatch.setitem(objectives.REGISTERED, "mine", SimpleNamespace(settings_class=OwnSettings))
    (tmp_path / "run.yaml").write_text(to_yaml(RunConfig(steps=1)))
    changes = {"objective.name": "mine", "objective.weights": {"a.csv": 1}}
    expected = OwnSettings("mine", 2.0, {"a.csv": 1.0})
    assert load_run_config(RunConfig(steps=1), changes).objective == expected
    assert load_run_config(tmp_path / "run.yaml", changes).objective == expected
    with pytest.raises(UserError, match="Give OwnSettings the name of its objective"):
        RunConfig(steps=1, objective=OwnSettings())
