import pytest

from flaxmodels.configs.errors import UserError
from flaxmodels.configs.run_files import load_run_config, presets, to_yaml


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
        ("steps=many", "steps=many: Input should be a valid integer"),
        ("steps=0", "steps must be at least 1"),
        ("steps=null", "one of steps and epochs"),
        ("dtype=float16", "dtype=float16: Input should be 'float32' or 'bfloat16'"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate must be above 0"),
        ("objective.mask_ratios=[0.5, 0.1]", "mask_ratios must be rising"),
        ("objective.mask_ratios=[0.1, 0.2, 0.3]", "row_shares must be a count"),
        ("data.train={a: 0}", "weight of a must be above 0"),
        ("data.train=[a", "data.train is not valid YAML"),
        ("accumulation=5", "must divide batch_size"),
        ("cluster.processes=2", "need distributed=true"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        load_run_config("tiny-mlm", [setting])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: run.yaml", "its own base"),
        ("base: tiny", "nor a preset: .*tiny-mlm, "),
        ("- steps", "key: value"),
        ("steps: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_run_config(tmp_path / "run.yaml")
