"""`flaxmodels doctor`."""

import functools
import json

import jax
import pytest

from flaxmodels import UserError, diagnosis
from flaxmodels.attention import reference, xla
from flaxmodels.diagnosis.measurement import Measurement
from flaxmodels.ops.tpu import launch
from tests.support.checkpoints import run_command
from tests.support.splash import pretending, splash_kernels


@pytest.fixture(autouse=True)
def one_workload(monkeypatch):
    monkeypatch.setattr(diagnosis, "WORKLOADS", diagnosis.WORKLOADS[-1:])
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: jax.devices(backend)[:2])


def test_a_sound_machine_is_reported_as_well(capsys):
    status, printed, _ = run_command(capsys, "doctor", "--json")
    report = json.loads(printed)
    assert status == 0
    assert report["versions"]["jax"] == jax.__version__
    (check,) = (check for check in report["checks"] if check["is_auto"])
    assert (check["backend"], check["status"]) == ("xla", "ok")
    assert 0 < check["gradient_error"] < 1e-5
    assert check["milliseconds"] > 0
    assert ("run_keys" in report) == (jax.default_backend() == "tpu")


def ignoring_the_window(attend):
    return lambda query, key, value, spec: attend(query, key, value, spec.replace(window=(99, 99)))


def crashing(_):
    def attend(*_):
        raise RuntimeError("out of shared memory")

    return attend


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(ignoring_the_window, "its error is above"), (crashing, "RuntimeError: out of shared")],
)
def test_a_faulty_back_end_is_named(monkeypatch, capsys, damage, reason):
    monkeypatch.setattr(xla, "attend", damage(xla.attend))
    status, printed, _ = run_command(capsys, "doctor", "--no-tune")
    assert status == 1
    assert f"failed: {reason}" in printed
    assert printed.endswith("Failed: xla.\n")


@pytest.fixture
def tune(monkeypatch, capsys, quick_compile):
    """Runs `doctor` as on a TPU, with only the search, on one row of 256 tokens and one head."""
    environment = diagnosis.environment() | {"platform": "tpu"}
    monkeypatch.setattr(diagnosis, "environment", environment.copy)
    monkeypatch.setattr(diagnosis, "WORKLOADS", ())
    tiny = functools.partial(diagnosis.TuningShape, heads=1, tokens=1)
    monkeypatch.setattr(diagnosis, "TuningShape", tiny)
    shape = "--length", "256", "--document-length", "90", "--band", "20", "--head-dim", "64"
    return functools.partial(run_command, capsys, "doctor", *shape)


@pytest.mark.slow
def test_every_tiling_is_checked_and_timed_in_the_interpreter(tune):
    with splash_kernels():
        status, printed, _ = tune("--json")
    report = json.loads(printed)
    assert status == 0
    assert len(report["trials"]) == 6
    for trial in report["trials"]:
        assert trial["measurement"]["status"] == "ok"
        assert 0 < trial["measurement"]["gradient_error"] < 1e-2
    for layers in ("band", "global"):
        trials = [trial for trial in report["trials"] if trial["layers"] == layers]
        fastest = min(trials, key=lambda trial: trial["measurement"]["milliseconds"])
        assert fastest["keys"].items() <= report["run_keys"].items()
        assert sum(trial["is_default"] for trial in trials) == 1


def test_a_tiling_that_does_not_compile_is_a_finding(tune, monkeypatch):
    def only_the_defaults(query, key, value, spec, tiling):
        default = (256, True) if spec.window == (None, None) else (128, False)
        if (tiling.block, tiling.fused_backward) != default:
            raise RuntimeError("Ran out of memory in memory space vmem\nand many more lines")
        return reference.attend(query, key, value, spec)

    monkeypatch.setattr(launch, "attend", only_the_defaults)
    with pretending("TPU v5p"):
        status, printed, _ = tune()
    assert status == 0
    assert printed.count("failed: RuntimeError: Ran out of memory in memory space vmem\n") == 4
    assert "run keys: tpu.band_block=128 tpu.global_block=256 tpu.fused_backward=true\n" in printed


def test_a_tiling_with_wrong_results_fails_the_machine_and_cannot_win(tune, monkeypatch):
    def wrong_in_large_bands(query, key, value, spec, tiling):
        is_wrong = tiling.block == 256 and spec.window != (None, None)
        return value if is_wrong else reference.attend(query, key, value, spec)

    monkeypatch.setattr(launch, "attend", wrong_in_large_bands)
    with pretending("TPU v5p"):
        status, printed, _ = tune()
    assert status == 1
    assert "run keys: tpu.band_block=128 " in printed
    assert printed.endswith("Failed: tpu.\n")


def test_the_fastest_trial_of_each_kind_of_layer_wins():
    trials = [
        diagnosis.Trial(layers, {layers: block}, False, Measurement("ok", milliseconds=time))
        for layers, block, time in [("band", 128, 2), ("band", 256, 1), ("global", 512, 3)]
    ]
    assert diagnosis.winning_keys(trials) == {"band": 256, "global": 512}


def test_a_shape_that_splash_refuses_is_not_tuned_on_another_back_end():
    shape = diagnosis.TuningShape(length=8, head_dim=48, tokens=8)
    with pretending("TPU v5p"), pytest.raises(UserError, match="head sizes of 64, 128 and 256"):
        next(diagnosis.tune_tpu(shape))
