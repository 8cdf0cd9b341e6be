"""Runs the Python and shell examples of README.md and docs/, each page in a folder of its own.

A comment on the line above a block says how to treat it:

    <!-- example: slow -->             runs under `make test-all` only
    <!-- example: needs a TPU pod -->  is only checked here: test_docs_in_miniature.py runs it
    <!-- example: weights HUB_ID -->   is slow; where that model does not download, it runs without
                                       its assertions on a stand-in
    <!-- example: file NAME -->        is written to NAME, for the examples after it
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import typer.main

from flaxmodels import UserError, cli
from flaxmodels.configs.run_files import load_run_config
from tests.support.checkpoints import download_error
from tests.support.helpers import assert_close
from tests.support.stand_ins import STAND_INS, save_stand_in

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHELLS = ("sh", "bash")

_BLOCK = re.compile(
    r"^(?: *<!-- example: (?P<kind>\S+) ?(?P<detail>[^\n]*?) ?-->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


class Example(NamedTuple):
    line: int
    language: str
    code: str
    kind: str | None
    detail: str | None


def examples(page):
    text = page.read_text()
    for block in _BLOCK.finditer(text):
        code = re.sub(f"(?m)^{block['indent']}", "", block["code"])
        line = text.count("\n", 0, block.start("code")) + 1
        if block["kind"] or block["language"] in ("python", *SHELLS):
            yield Example(line, block["language"], code, block["kind"], block["detail"])


def run_page(page, folder, slow):
    """Runs a page's examples in order, in a fresh interpreter. Returns those that lack weights."""
    program, left_out = ["import pathlib, subprocess", "namespace = {'__name__': '__main__'}"], []
    for line, language, code, kind, detail in examples(page):
        if kind == "needs" or (kind in ("slow", "weights") and not slow):
            continue
        is_absent = kind == "weights" and download_error(detail)
        if is_absent and detail in STAND_INS and not (folder / detail).exists():
            save_stand_in(detail, folder)
        if is_absent and detail not in STAND_INS:
            left_out.append(f"line {line}, as {detail} does not download here")
        elif kind == "file":
            program.append(f"pathlib.Path({detail!r}).write_text({code!r})")
        elif language == "python":
            source = "\n" * (line - 1) + code
            compiled = f"compile({source!r}, {str(page)!r}, 'exec', optimize={bool(is_absent)})"
            program.append(f"exec({compiled}, namespace)")
        else:
            program.append(
                f"subprocess.run(['bash', '-eo', 'pipefail', '-c', {code!r}], check=True)"
            )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        [sys.executable, "-c", "\n".join(program)],
        cwd=folder,
        env=os.environ | {"PATH": path, "JAX_COMPILATION_CACHE_DIR": str(folder / ".compiled")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return left_out


def command_lines(code):
    """The words of each `flaxmodels` command."""
    for line in re.findall(
        r"(?m)(?:^(?:\w+=\S+ )*|\| )flaxmodels (\w.*)", code.replace("\\\n", " ")
    ):
        words = shlex.split(line, comments=True)
        yield list(itertools.takewhile(lambda word: word not in ("|", "&&", ";"), words))


def check_commands(code):
    """Each `flaxmodels` line names a real command, with options that it has."""
    commands = typer.main.get_command(cli.app).commands
    for name, *words in command_lines(code):
        known = {o for p in commands[name].params for o in (*p.opts, *p.secondary_opts)}
        options = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert not options - {*known, "--help"}, options - known


def check_run_keys(code):
    for name, *words in command_lines(code):
        if name in ("train", "plan"):
            load_run_config(words[0], [word for word in words if re.match(r"[\w.]+=", word)])


def pages_with(*kinds):
    return [page for page in PAGES if any(each.kind in kinds for each in examples(page))]


def page_name(page):
    return page.name


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_example_is_well_formed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line, language, code, kind, detail in examples(page):
        assert kind in (None, "slow") or (kind in ("needs", "weights", "file") and detail), line
        if kind == "file":
            Path(detail).write_text(code)
        elif language == "python":
            compile(code, f"{page}:{line}", "exec")
        elif language in SHELLS:
            subprocess.run(["bash", "-n", "-c", code], check=True)
            check_commands(code)
            if kind == "needs":
                check_run_keys(code)


@pytest.mark.parametrize("page", pages_with(None), ids=page_name)
def test_quick_examples(page, tmp_path):
    run_page(page, tmp_path, slow=False)


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("slow", "weights"), ids=page_name)
def test_all_examples(page, tmp_path):
    if left_out := run_page(page, tmp_path, slow=True):
        pytest.skip(f"The other examples passed. Left out: {'; '.join(left_out)}")


@pytest.mark.slow
def test_the_ported_examples_give_transformers_results(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    theirs = {hub_id: save_stand_in(hub_id, tmp_path) for hub_id in STAND_INS}
    monkeypatch.chdir(tmp_path)
    ours, inputs = {}, {}
    for example in examples(ROOT / "docs/porting.md"):
        if example.language == "python":
            exec(compile(example.code, "porting.md", "exec", optimize=1), ours)
            inputs[example.detail] = {
                name: torch.tensor(x).long() for name, x in ours["batch"].items()
            }
    (masked, embedder, gemma), (sentence, texts, prompt) = theirs.values(), inputs.values()
    with torch.no_grad():
        assert_close(ours["at_masks"], masked(**sentence).logits[:, 6])
        vectors = torch.nn.functional.normalize(embedder(**texts).last_hidden_state[:, 0])
        assert_close(ours["vectors"], vectors)
    expected = gemma.generate(**prompt, max_new_tokens=12)
    assert ours["ids"].tolist() == expected.tolist()
    assert ours["result"]["generated_text"] == ours["m"].tokenizer.decode(expected[0], True)


@pytest.mark.parametrize("block", ["python\nassert x == 2", "sh\nfalse\ntrue"])
def test_a_broken_example_is_noticed(tmp_path, block):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nx = 1\n```\n\n<!-- example: slow -->\n```{block}\n```\n")
    run_page(page, tmp_path, slow=False)
    with pytest.raises(AssertionError, match="Error"):
        run_page(page, tmp_path, slow=True)
    with pytest.raises(AssertionError, match="--topk"):
        check_commands("flaxmodels fill-mask model text --topk 3")
    with pytest.raises(UserError, match="stepz"):
        check_run_keys("flaxmodels train tiny-mlm stepz=3")
