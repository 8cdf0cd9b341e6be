"""`make wheels` and `make gpu`. No test here reaches a package index or judges a speed."""

import importlib
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from benchmarks.harness.setting import settle

ROOT = Path(__file__).parents[1]

# Each release's requirements, the newest release first.
INDEX = {
    "app": {"2.0": ["lib>=2", "old; python_version < '3.12'", "docs; extra == 'docs'", "kept"]},
    "lib": {"3.0": [], "2.5": ["leaf"], "1.0": []},
    "cap": {"1.0": ["lib<3"]},
    "paths": {
        "9.0": [],
        "1.5": ["base", "cloud; extra == 'cloud'", "paths[cloud]; extra == 'cloud'"],
    },
    **{name: {"1.0": []} for name in ("old", "docs", "kept", "leaf", "base", "cloud")},
}
SAMPLE_TESTS = """
import pytest

@pytest.mark.parametrize("case", ["sound", "band of 128"])
def test_kernel(case):
    assert case == "sound"
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    settle("cuda", tmp_path, False, rehearsal=True)
    names = "__main__", "parts", "runner", "summary", "wheels"
    return SimpleNamespace(
        **{x.strip("_"): importlib.import_module(f"benchmarks.machine.{x}") for x in names}
    )


def packed(machine, folder, wanted, listing, python="3.12"):
    fetched = set()

    def fetch(text):
        assert text not in fetched, "Each download is made once."
        fetched.add(text)
        asked = Requirement(text)
        version = next(x for x in INDEX[asked.name] if x in asked.specifier)
        with zipfile.ZipFile(folder / f"{asked.name}-{version}-py3-none-any.whl", "w") as wheel:
            lines = "".join(f"Requires-Dist: {x}\n" for x in INDEX[asked.name][version])
            wheel.writestr(f"{asked.name}-{version}.dist-info/METADATA", lines)
        return Path(wheel.filename)

    target = machine.wheels.Machine(machine.wheels.read_packages(listing), python, "x86_64")
    return [x.name.partition("-py3")[0] for x in machine.wheels.resolve(wanted, target, fetch)]


def test_only_what_is_missing_or_too_old_is_packed(machine, tmp_path):
    listing = "lib==1.0\nkept==0.1\npaths==1.5"
    assert packed(machine, tmp_path, ["app"], listing) == ["app-2.0", "lib-3.0"]
    assert packed(machine, tmp_path, ["app"], "lib\nkept", "3.11") == ["app-2.0", "old-1.0"]
    # A later bound takes back an earlier choice, and an installed package's extra has needs.
    found = packed(machine, tmp_path, ["app", "cap", "paths[cloud]"], listing)
    assert found == ["app-2.0", "cap-1.0", "cloud-1.0", "leaf-1.0", "lib-2.5"]


def test_the_accelerators_own_packages_are_never_replaced(machine, tmp_path):
    with pytest.raises(machine.wheels.PackingError, match=r"its own jax>=0\.10\.2.* has 0\.4\.1"):
        packed(machine, tmp_path, ["jax>=0.10.2"], "jax==0.4.1")

    def asked(packages):
        return " ".join(machine.wheels.requirements(machine.wheels.Machine(packages, "3.12", "")))

    assert "transformers>=" in asked({"torch": "2.11.0"}) and "transformers" not in asked({})


def test_both_of_pips_listings_are_read(machine):
    table = (
        "Package  Version\n-------- -------\nPyYAML   6.0.2\ntorch    2.11.0+cu130  /src/torch\n"
    )
    frozen = "# A comment\n-e git+file:///x\nml_dtypes==0.5.1\nown @ file:///own\nAll is well."
    assert machine.wheels.read_packages(table + frozen) == {
        "pyyaml": "6.0.2",
        "torch": "2.11.0+cu130",
        "ml-dtypes": "0.5.1",
        "own": None,
    }


def run(machine, out, parts, minutes):
    summary = machine.summary.Summary(out, "A run", [part.name for part in parts])
    machine.runner.Runner(out, summary, minutes).run_all(parts)
    assert all(failure in summary.write() for failure in summary.failures())
    return summary.failures()


def test_failed_tests_and_programs_are_named(machine, tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    tests = machine.parts.python("pytest", "-v", "--rootdir", tmp_path, tmp_path / "test_sample.py")
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    parts = [
        machine.parts.Part("crash", [sys.executable, "-c", "import absent"], 1),
        machine.parts.Part("serial", tests, 1, alone),
        machine.parts.Part("parallel", [*tests, "-p", "xdist.plugin", "-n1"], 1, alone),
        machine.parts.Part("sound", [sys.executable, "-c", ""], 1),
    ]
    crash, *failed = run(machine, tmp_path, parts, 5)
    assert crash == "crash: ModuleNotFoundError: No module named 'absent'"
    assert [(x.partition(":")[0], x.partition("::")[2]) for x in failed] == [
        (name, "test_kernel[band of 128]") for name in ("serial", "parallel")
    ]


def test_the_time_limit_names_what_it_cut(machine, tmp_path):
    # While it runs, this part copies the summary, as a kill would leave it.
    hangs = ["sh", "-c", f"sleep 0.3; cp {tmp_path}/summary.md {tmp_path}/then; sleep 600"]
    parts = [machine.parts.Part(name, hangs, 1) for name in ("hangs", "late")]
    start = time.monotonic()
    failures = run(machine, tmp_path, parts, 2 / 60)
    assert time.monotonic() - start < 30
    assert failures == ["hangs: cut by the time limit", "late: not started: no time was left"]
    assert "- hangs: did not finish\n- late: not started" in (tmp_path / "then").read_text()


def test_failed_contestants_and_missing_rows_are_named(machine, tmp_path):
    reports = [{"name": "flaxmodels"}, {"name": "flex", "error": "RuntimeError: out of memory"}]
    whole = json.dumps({"name": "training/a", "contestants": reports})
    (tmp_path / "results.jsonl").write_text(f'{whole}\n{{"name": "training/b", "cont')
    summary = machine.summary.Summary(tmp_path, "A run", ["training"])
    outcome = summary.outcomes["training"]
    outcome.state, outcome.rows = machine.summary.PASSED, ["training/a", "training/b"]
    assert summary.failures() == [
        "training: training/a, flex: RuntimeError: out of memory",
        "training: no result for training/b",
    ]
    assert "| training | failed |" in summary.write()


@pytest.mark.parametrize("arguments", [["speed"], ["--minutes=0"]])
def test_a_bad_request_is_refused_at_once(machine, tmp_path, arguments):
    with pytest.raises(SystemExit, match="2"):
        machine.main.main([*arguments, "--rehearse=gpu", f"--out={tmp_path}/out"])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("device", "parts"), [("gpu", []), ("tpu", ["training", "decoding"])])
def test_a_rehearsal_gives_every_row_beside_a_peer(tmp_path, device, parts):
    # Without wheels it needs a setuptools that builds wheels by itself.
    pytest.importorskip("setuptools", minversion="70.1")
    options = f"--rehearse={device}", f"--out={tmp_path}", f"--wheels={tmp_path}/none"
    command = [sys.executable, "-m", "benchmarks.machine", *parts, *options]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert len(list(tmp_path.iterdir())) <= 8
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    rows = {each["name"]: each["contestants"] for each in map(json.loads, lines)}
    expected = {"training/20x2048-bfloat16", "decoding/gemma-2b-bfloat16-1x-decode"}
    if device == "gpu":
        expected |= {f"inference/{x}-bfloat16" for x in ("64x512", "4x8192", "1x32768", "mixed")}
        expected |= {f"attention/band-{x}-forward-backward" for x in (2048, 8192, 32_768)}
        expected |= {"attention/global-8192-forward"}
    assert expected <= rows.keys()
    for name, (ours, *peers) in rows.items():
        assert "difference" in ours and f"`{name}`" in (tmp_path / "summary.md").read_text()
        assert device == "gpu" or [each["name"] for each in peers] == ["xla"]
