"""The harness behind `python -m benchmarks`. No test here judges a speed."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_suite_lists_its_rows(device):
    assert "inference/mixed-bfloat16: flaxmodels, " in benchmarks("--list", "--device", device)


@pytest.mark.parametrize(
    ("output", "agrees"),
    [([1, 2.0001], True), ([1, 2.1], False), ([1, np.nan], False), ([1, 2, 3], False)],
)
def test_outputs_are_held_to_the_first_peers(output, agrees, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    from benchmarks.harness import _judge
    from benchmarks.rows import Contestant, Row

    def worker(name, seconds, output):
        np.savez(tmp_path / name, output)
        contestant = Contestant(name, "jax", list, ours=name == "ours")
        files = {"outputs": tmp_path / f"{name}.npz"}
        return SimpleNamespace(
            row="row", contestant=contestant, report={"seconds": seconds}, **files
        )

    workers = [worker("ours", 1, output), worker("slow", 8, [1, 2]), worker("fast", 3, [1, 2])]
    ours, *_ = _judge(Row("row", [], work=10, tolerance=1e-3), workers)
    assert (ours["rate"], ours["speedup"]) == (10, 3)
    assert ("error" not in ours) == agrees


@pytest.mark.slow
def test_a_row_runs_beside_transformers():
    pytest.importorskip("transformers")
    options = "--device=cpu", "--skip=compiled", "--seconds=0", "--parallel=2", "--json"
    ours, peer = map(json.loads, benchmarks("inference/1x32-float32", *options).splitlines())
    assert (ours["contestant"], peer["contestant"]) == ("flaxmodels", "transformers-sdpa")
    assert 0 < ours["difference"] < 1e-5
