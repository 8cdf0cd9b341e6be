"""`flaxmodels doctor`."""

import json

import jax
import pytest

from flaxmodels import diagnosis
from flaxmodels.attention import xla
from tests.checkpoints import run_command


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
    status, printed, _ = run_command(capsys, "doctor")
    assert status == 1
    assert f"failed: {reason}" in printed
    assert printed.endswith("Failed: xla.\n")
