"""The harness behind `python -m benchmarks`. No test here judges a speed."""

import ast
import importlib.util
import json
import os
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.harness.plot import curves
from benchmarks.harness.run import compare
from benchmarks.inputs import models
from benchmarks.profile import seconds_by_kind

ROOT = Path(__file__).parents[1]

# A suite whose contestants do no work, and go wrong in each way that one can.
FAULTY_SUITE = """
import time
from benchmarks.harness.rows import Contestant, Row

def contestant(name, call, through=None, **traits):
    return Contestant(name, "jax", lambda: call, through, **traits)

def rows():
    sound = contestant("flaxmodels", lambda: [[1, 2]], "Python")
    peers = [
        contestant("crashes", lambda: 1 / 0),
        contestant("hangs", lambda: time.sleep(600)),
        contestant("slow", lambda: time.sleep(600), patience=0.1),
        contestant("sound", lambda: lambda: [[1, 2]]),
    ]
    yield Row("faults", [sound, *peers], 1)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """The benchmarks keep their settings in the environment, which other tests share."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


def report(name, seconds, through=None, **others):
    figures = {"seconds": seconds, "fastest": seconds, "first_result": seconds + 6}
    return {"name": name, "through": through, **figures, "peak_bytes": 1e9, **others}


def result(name, *contestants, **fields):
    usual = {"work": 120, "unit": "tokens", "targets": {}, "limits": {}, "flops": 0}
    return usual | {"name": name, "contestants": contestants, "bytes_read": 0, "quick": 0} | fields


def table(printed):
    titles, _, *lines = (x[2:-2].split(" | ") for x in printed.splitlines() if x.startswith("|"))
    return [dict(zip(titles, cells, strict=True)) for cells in lines]


def test_every_feature_has_rows_through_both_interfaces(capsys):
    from flaxmodels.evaluation import TASKS
    from flaxmodels.train.objectives import OBJECTIVES

    main(["--list", "--device=cpu"])
    listed = capsys.readouterr().out
    for task in TASKS:
        for size in ("small", "large"):
            assert f"evaluation/{task}-{size}: flaxmodels, flaxmodels-command, " in listed
    for objective in OBJECTIVES:
        assert f"runs/{objective}: flaxmodels-command, " in listed


def test_the_names_that_contestants_import_exist():
    """Contestants import inside their functions, so listing the rows would not show a rename."""
    for file in (ROOT / "benchmarks").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("flaxmodels"):
                for alias in node.names:
                    pkgutil.resolve_name(f"{node.module}.{alias.name}")


def test_the_gpu_has_its_rows(capsys):
    main(["--list", "--device=cuda"])
    listed = capsys.readouterr().out
    assert "inference/mixed-bfloat16: flaxmodels, transformers-sdpa, " in listed
    assert "attention/band-8192-forward: flaxmodels, flex-compiled" in listed


def test_a_tpu_has_the_same_rows_beside_the_xla_back_end(capsys):
    def listed(device):
        suites = "^(attention|inference|training/.*16|decoding)"
        main(["--list", f"--device={device}", suites])
        return dict(line.split(": ") for line in capsys.readouterr().out.splitlines())

    assert listed("tpu") == dict.fromkeys(listed("cuda"), "flaxmodels, xla")


@pytest.mark.parametrize(
    ("output", "agrees"),
    [([1, 2.0001], True), ([1, 2.1], False), ([1, np.nan], False), ([1, 2, 3], False)],
)
def test_outputs_are_held_to_the_first_peers(output, agrees):
    reports = [report("ours", 1, "Python"), report("silent", 1), report("peer", 1)]
    compare(reports, [[np.array(output)], [], [np.array([1, 2])]], 1e-3)
    assert ("error" not in reports[0]) == agrees


def test_the_table_has_each_rows_last_run_beside_the_best_peer(tmp_path, capsys):
    ours = report("flaxmodels", 1, "Python"), report("flaxmodels-command", 2, "command")
    peers = report("transformers", 8), report("transformers-compiled", 4), report("openvino", 3)
    results = [
        result("inference/row", report("flaxmodels", 99, "Python")),
        result("hardware/matmul", report("jax", 2), report("torch", 1), work=100),
        result("inference/row", *ours, *peers, targets={"transformers": 4, "open": 4}, flops=50),
    ]
    (file := tmp_path / "results").write_text("\n".join(map(json.dumps, results)))
    assert main(["--no-run", f"--results={file}"]) == 0
    python, command = table(capsys.readouterr().out)
    assert (python["flaxmodels"], python["× best"]) == ("120/s", "3.00")
    assert python["Target"] == "4× transformers: 4.00, met; 4× open: 3.00, missed"
    assert python["Of the limit"] == "50% matmul"
    assert command["× best"] == "4.50"  # The peer's whole script takes 9 s.


def test_the_plot_takes_the_best_compiled_attention():
    peers = report("transformers-flex-compiled", 2), report("transformers-sdpa-compiled", 3)
    results = {
        "inference/1x8192-float32": result("", report("flaxmodels", 4), *peers),
        "inference/4x512-float32": result("", report("flaxmodels", 1)),
        "inference/4x512-bfloat16": result("", report("flaxmodels", 0.5)),
    }
    assert curves(results, "float32") == {
        "flaxmodels": {512: 120, 8192: 30},
        "transformers-compiled": {8192: 60},
    }


@pytest.mark.parametrize("length", [32, 8192])
def test_flops_are_those_that_training_counts(length):
    from flaxmodels.configs.run_files import load_run_config
    from flaxmodels.models import UltrabertForMaskedLM
    from flaxmodels.train.flops import language_model_flops
    from flaxmodels.train.model_configs import model_config

    model = UltrabertForMaskedLM(model_config(load_run_config("ultrabert-150m")))
    forward = models.ultrabert_flops(length) + models.ultrabert_head_flops()
    assert 3 * forward == pytest.approx(language_model_flops(model, length, 1))


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["--timeout=8", "--prepare-within=8 --parallel=5"])
def test_a_contestant_that_fails_stops_no_other(tmp_path, limit):
    copy = shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    (copy / "suites/growth.py").write_text(FAULTY_SUITE)
    command = [sys.executable, "-m", "benchmarks", "^growth", "--seconds=0", *limit.split()]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (line,) = table(printed.stdout)
    assert line["Difference"] == "0e+00"
    assert line["Peers, the best first"].endswith("; slow < 10/s")
    assert "crashes: ZeroDivisionError" in printed.stdout
    assert "hangs: killed" in printed.stdout


@pytest.mark.slow
def test_rows_run_beside_their_peers_with_equal_outputs(tmp_path):
    # Imported here, OpenVINO would start its telemetry.
    if not importlib.util.find_spec("openvino"):
        pytest.skip("needs the peers extra")
    rows = "inference/1x32-float32", "pipelines/embedding-small", "training/.*float32"
    options = "--quick", "--all", "--device=cpu", r"--skip=compiled|-(1|32)$", "--seconds=0"
    command = [sys.executable, "-m", "benchmarks", *rows, *options, f"--plot={tmp_path}/svg"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert [float(line["Difference"]) < 1e-5 for line in table(printed)] == [True] * 4
    assert "openvino" in (tmp_path / "svg").read_text()


def test_a_profile_counts_each_moment_once():
    starts = [(0, "while.1"), (1, "dot.1"), (3, "copy"), (9, "dot.2")]
    ends = [(4, "end: copy"), (7, "end: dot.1"), (10, "end: dot.2"), (12, "end: while.1")]
    assert seconds_by_kind(starts + ends) == {"dot": 6, "copy": 1}
