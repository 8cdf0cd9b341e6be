"""The command itself, and `convert`, `fill-mask` and `embed`."""

import gzip
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import flaxmodels as fm
from tests.support.checkpoints import (
    assert_same_guesses,
    assert_same_params,
    run_command,
    tiny_loaded,
)
from tests.support.helpers import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")

TEXTS = ["the sky is [MASK].", "[MASK] a [MASK]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_loaded(num_hidden_layers=1).save(folder)
    return folder


def python(*arguments, **environment):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {"JAX_PLATFORMS": "cpu"} | environment,
        capture_output=True,
        text=True,
        check=True,
    )


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "flaxmodels", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "fill-mask" in result.stdout
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "tokenizers", "pydantic", "huggingface_hub"}


def test_importing_every_name_changes_no_setting_and_needs_no_torch():
    program = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
from flaxmodels import *
assert before[0].items() <= jax.config.values.items() and before[1] == os.environ
print(UltrabertForMaskedLM.__name__, "torch" in sys.modules)
"""
    assert python("-c", program).stdout.split() == ["UltrabertForMaskedLM", "False"]


def test_a_second_start_reuses_the_compilations(folder, tmp_path):
    command = "-m", "flaxmodels", "fill-mask", folder, TEXTS[0]
    settings = {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    first, second = (python(*command, **settings) for _ in range(2))
    assert "cache hit for 'jit_encode'" not in first.stderr
    assert "cache hit for 'jit_encode'" in second.stderr
    assert first.stdout == second.stdout


def test_fill_mask(folder, capsys):
    expected = fm.pipeline("fill-mask", folder)(TEXTS, top_k=2)
    for texts, wanted in ((TEXTS, expected), (TEXTS[:1], expected[0])):
        status, output, _ = run_command(capsys, "fill-mask", folder, *texts, "--top-k=2", "--json")
        assert status == 0
        assert_same_guesses(json.loads(output), wanted, 1e-5)
    lines = run_command(capsys, "fill-mask", folder, *TEXTS, "--target", " the")[1].splitlines()
    assert lines[::2] == ["Text 1, mask 1:", "Text 2, mask 1:", "Text 2, mask 2:"]
    assert lines[1].endswith("the  the sky is the.")
    assert lines[3].endswith("[CLS] the a[MASK][SEP]")


def test_embed(folder, tmp_path, capsys, monkeypatch):
    expected = fm.pipeline("embedding", folder)(TEXTS)
    assert_close(json.loads(run_command(capsys, "embed", folder, *TEXTS, "--json")[1]), expected)

    data = f"\r\n{TEXTS[0]}\r\n \r\n{TEXTS[1]}".encode("utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    _, output, errors = run_command(capsys, "embed", folder, "--file", "-")
    assert_close(np.loadtxt(io.StringIO(output)), expected)
    assert "Blank lines skipped: 2" in errors

    out = tmp_path / "vectors.npy"
    assert run_command(capsys, "embed", folder, *TEXTS * 6, "--out", out)[0] == 0
    assert run_command(capsys, "embed", folder, "other", "--out", out)[0] == 2
    failing = "b" * 9, "--max-length=4", "--no-truncate", "--overwrite"
    assert run_command(capsys, "embed", folder, *failing, "--out", out)[0] == 2
    assert_close(np.load(out), np.tile(expected, (6, 1)))
    assert list(tmp_path.iterdir()) == [out]

    tokens = json.loads(run_command(capsys, "embed", folder, TEXTS[0], "--per-token")[1])
    assert_close(np.mean(tokens, axis=1), expected[:1])


def test_texts_come_from_a_pipe_or_from_records(folder, tmp_path, capsys, monkeypatch):
    expected = run_command(capsys, "embed", folder, *TEXTS)[1]
    lines = "\n".join(TEXTS).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "a.csv").write_text(f"id,note\n1,{TEXTS[0]}\n2,{TEXTS[1]}\n")
    records = "--file", tmp_path / "a.csv", "--column", "text=note"
    for source in ((), ("--file", tmp_path / "a.txt.gz"), records):
        assert run_command(capsys, "embed", folder, *source)[1] == expected


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_an_error_names_the_line_of_its_text(folder, tmp_path, capsys, name):
    (tmp_path / name).write_text("text\n\n\n" + "b" * 20)
    arguments = "embed", folder, "--file", tmp_path / name, "--max-length=9", "--no-truncate"
    status, _, errors = run_command(capsys, *arguments)
    assert (status, f"{name}, line 4 has 22 tokens" in errors) == (2, True)


def test_a_closed_pipe_ends_a_command_in_silence():
    reader, writer = os.pipe()
    os.close(reader)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with os.fdopen(writer, "wb") as output:
        command = sys.executable, "-m", "flaxmodels", "--version"
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, env=environment)
    assert (result.returncode, result.stderr) == (1, b"")


def test_convert_goes_to_the_other_format(folder, tmp_path, capsys):
    for source, format in ((folder, "orbax"), (tmp_path / "orbax", "transformers")):
        output = run_command(capsys, "convert", source, tmp_path / format, "--json")[1]
        assert json.loads(output) == {"folder": str(tmp_path / format), "format": format}
        assert_same_params(fm.load(tmp_path / format), fm.load(folder))
    assert (tmp_path / "transformers/model.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fill-mask", "./absent", "[MASK]"], "./absent is neither"),
        (["fill-mask", "MODEL", "no mask"], "has no [MASK]"),
        (["fill-mask", "MODEL"], "Standard input holds no text"),
        (["fill-mask", "MODEL", "[MASK]", "--top-k=0"], "--top-k"),
        (["embed", "MODEL", "--file", "\x1b[2J[bold]"], r"no file at \x1b[2J[bold]"),
        (["embed", "MODEL", "--file", os.devnull], "holds no text"),
        (["embed", "MODEL", "a", "--out", "vectors.csv"], ".npy"),
        (["embed", "MODEL", "a", "--out", "absent/vectors.npy"], "no folder absent"),
        (["embed", "MODEL", "a", "--out", "v" * 300 + ".npy"], "Cannot write"),
        (["embed", "MODEL", "a", "--file", "-"], "only one of the two"),
        (["embed", "MODEL", "a", "--column", "text=body"], "--file of records"),
        (["generate", "MODEL", "a", "-n", "-1"], "max_new_tokens"),
        (["generate", "MODEL", "--messages", os.devnull], "is not JSON"),
        (["chat", "MODEL"], "needs a causal-lm head"),
        (["predict", "MODEL", "a"], "no head for classes"),
        (["embed", "MODEL", "a", "--dtype", "half"], "bfloat16"),
        (["convert", "MODEL", "MODEL"], "earlier save"),
        (["convert", "MODEL", "out", "--to", "onnx"], "orbax"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(folder, capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    arguments = [folder if argument == "MODEL" else argument for argument in arguments]
    status, output, errors = run_command(capsys, *arguments)
    assert (status, output) == (2, "")
    assert message in errors
