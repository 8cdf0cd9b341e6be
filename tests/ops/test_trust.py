"""The first-use check, in real processes, with the CPU standing in for the card."""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from flaxmodels.attention import attention
from flaxmodels.ops import hopper, trials, trust
from tests.support.checkpoints import run_command
from tests.support.cudnn import AMPERE, HOPPER, cudnn_kernels
from tests.support.helpers import assert_close, tiny_model
from tests.support.hopper import hopper_kernels

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the CPU stands in")

NO_MESH = AbstractMesh((), ())
# The real check of cuDNN, on one sample, after a line that may damage the kernel.
REAL_CHECK = """
import sys
import jax
from flaxmodels.diagnosis import first_use
from flaxmodels.ops import cudnn
from tests.support.cudnn import cudnn_kernels

first_use.SAMPLES, attend = {{"packed": first_use.SAMPLES["packed"]}}, cudnn.attend

def with_wrong_gradient(query, *others, **named):
    spoilt = 2 * query[0, 7, 0] - jax.lax.stop_gradient(query[0, 7, 0])
    return attend(query.at[0, 7, 0].set(spoilt), *others, **named)

{}
with cudnn_kernels():
    first_use.main(*sys.argv[1:])
"""
PASSES = f"print({trials.PASSED!r})"


class Machine:
    """Has a card and its driver, and counts the checks that are started."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.syspath_prepend(Path(__file__).parents[2])
        self.install_card(AMPERE)
        self.install_driver("GPU-1, 580.1")
        self.restart()

    def install_card(self, capability):
        self.monkeypatch.setattr(trust, "compute_capability", lambda: capability)

    def install_driver(self, listing):
        (self.folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'")
        (self.folder / "nvidia-smi").chmod(0o755)

    def check_with(self, program):
        note = f"import os, sys; print(os.getpid(), file=open({str(self.folder / 'pids')!r}, 'a'))"
        self.monkeypatch.setattr(trials, "_PROGRAM", ("-c", f"{note}\n{program}"))

    def restart(self):
        """Forgets what a new process would not know."""
        self.monkeypatch.setattr(trust, "_trusted", {})
        self.monkeypatch.setattr(trust, "_agreed", {})

    def trusts(self, kernel="cudnn"):
        self.restart()
        return trust.is_trusted(kernel, NO_MESH)

    @property
    def checks(self):
        return [int(pid) for pid in (self.folder / "pids").read_text().split()]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("flaxmodels"), "propagate", True)
    return Machine(tmp_path, monkeypatch)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@contextlib.contextmanager
def as_on_a_gpu():
    with cudnn_kernels(AMPERE), mock.patch("flaxmodels.attention.backends.target_device") as target:
        target.return_value.platform = "gpu"
        yield


def auto_uses_cudnn():
    """Runs a call under `auto`, holds it to the reference, and returns which kernel served it."""
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1, 64, 2, 64)), jnp.bfloat16)
    with as_on_a_gpu():
        traced = jax.jit(lambda x: attention(x, x, x)).trace(x)
        assert_close(traced.lower().compile()(x), attention(x, x, x, backend="reference"), 2e-2)
    return "dot_product_attention_fwd" in str(traced.jaxpr)


def test_a_sound_kernel_is_checked_once_and_then_used(machine, caplog):
    machine.check_with(REAL_CHECK.format(""))
    assert auto_uses_cudnn()
    machine.restart()
    assert auto_uses_cudnn()
    assert len(machine.checks) == 1 and not warnings(caplog)


@pytest.mark.parametrize(
    ("program", "seconds", "reason"),
    [
        (
            REAL_CHECK.format("cudnn.attend = with_wrong_gradient"),
            55,
            "its error on the case 'packed' is 0.",
        ),
        (REAL_CHECK.format("cudnn.attend = None"), 55, "its check crashed: TypeError"),
        ("import ctypes; ctypes.string_at(0)", 55, "its check crashed: Segmentation fault"),
        (f"{PASSES}; sys.stdout.flush(); os.abort()", 55, "its check crashed: Aborted"),
        ("sys.exit(0)", 55, "its check crashed"),
        ("import time; time.sleep(600)", 1, "its check took over 1 seconds"),
    ],
    ids=["wrong_gradient", "exception", "segfault", "abort_at_exit", "no_verdict", "hang"],
)
def test_any_doubt_means_the_library_path_and_one_line(
    machine, caplog, monkeypatch, program, seconds, reason
):
    monkeypatch.setattr(trust, "FIRST_USE_SECONDS", seconds)
    machine.check_with(program)
    assert not auto_uses_cudnn() and not auto_uses_cudnn()
    (line,) = warnings(caplog)
    assert f"cudnn ({reason}" in line and "\n" not in line
    with pytest.raises(ProcessLookupError):
        os.kill(*machine.checks, 0)


def test_a_check_that_hangs_ends_itself_if_its_caller_is_gone(machine):
    program = REAL_CHECK.format("cudnn.attend = lambda *_, **__: __import__('time').sleep(600)")
    command = [sys.executable, "-c", program, "cudnn", "0", "cpu", "-4"]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=120)
    assert ended.returncode == -signal.SIGALRM


@pytest.mark.parametrize("changed", ["card", "driver", "jax", "source"])
def test_a_verdict_holds_for_one_card_driver_jax_and_source(machine, monkeypatch, changed):
    machine.check_with(PASSES)
    assert machine.trusts() and machine.trusts() and len(machine.checks) == 1
    if changed == "jax":
        monkeypatch.setattr(jax, "__version__", "9.9")
    elif changed == "source":
        read = Path.read_text
        edited = lambda path, **how: read(path, **how) + "#" * (path.name == "sweep.py")  # noqa: E731
        monkeypatch.setattr(Path, "read_text", edited)
    else:
        machine.install_driver("GPU-2, 580.1" if changed == "card" else "GPU-1, 590.0")
    assert machine.trusts() and len(machine.checks) == 2


@pytest.mark.parametrize(
    ("program", "lapses"), [("sys.exit(1)", True), (f"print({trials.WRONG + 'no'!r})", False)]
)
def test_a_crash_is_tried_again_later_and_a_wrong_result_on_request(machine, program, lapses):
    machine.check_with(program)
    assert not machine.trusts()
    machine.check_with(PASSES)
    assert not machine.trusts()
    with mock.patch("time.time", return_value=time.time() + 4000):
        assert machine.trusts() == lapses
    assert trust.check_kernels()["cudnn"].doubt is None
    assert machine.trusts()


@pytest.mark.parametrize("content", ["", "[]", '{"cudnn": 1}', '{"cudnn": [null, false, "x"]}'])
def test_a_damaged_verdict_is_made_anew(machine, content):
    machine.check_with(PASSES)
    machine.trusts()
    (file,) = machine.folder.glob("cache/flaxmodels/kernels/*.json")
    file.write_text(content)
    assert machine.trusts() and len(machine.checks) == 2 and json.loads(file.read_text())


@pytest.mark.parametrize("obstacle", ["cache", "nvidia-smi"])
def test_what_cannot_be_remembered_is_checked_each_time(machine, obstacle):
    (machine.folder / obstacle).write_text("#!/bin/sh\nexit 9")
    machine.check_with(PASSES)
    assert machine.trusts() and machine.trusts() and len(machine.checks) == 2


def test_callers_that_start_together_share_one_check(machine):
    machine.check_with(f"import time; time.sleep(0.5); {PASSES}")
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: trust.is_trusted("cudnn", NO_MESH), range(4)))
    assert len(machine.checks) == 1


@pytest.mark.parametrize("failing", [None, "hopper", "fused"])
def test_a_model_gets_just_those_of_our_kernels_that_passed(machine, failing):
    machine.install_card(HOPPER)
    machine.check_with(f"assert sys.argv[1] not in ('cudnn', {failing!r}); {PASSES}")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1}
    model, params = tiny_model("ultrabert", "none", dtype="bfloat16", **sizes)
    with hopper_kernels(), mock.patch("flaxmodels.attention.backends.target_device") as target:
        target.return_value.platform = "gpu"
        program = str(jax.make_jaxpr(model.apply)({"params": params}, np.ones((1, 128), int)))
    assert ("attention_forward" in program) == (failing != "hopper")
    assert ("rope_matmul" in program) == ("gate_matmul" in program) == (failing != "fused")


def test_an_old_jax_on_a_hopper_card_is_named(machine, monkeypatch, caplog):
    machine.install_card(HOPPER)
    monkeypatch.setattr(hopper, "compute_capability", lambda: HOPPER)
    monkeypatch.setattr(hopper, "OLDEST_JAX", (9, 9))
    machine.check_with(PASSES)
    assert machine.trusts("cudnn") and not trust.is_trusted("hopper", NO_MESH)
    (line,) = warnings(caplog)
    assert "hopper and fused (it needs jax 9.9" in line


def test_nothing_is_trusted_on_a_card_that_is_absent(machine, caplog):
    card = AbstractMesh((1,), ("fsdp",), abstract_device=AbstractDevice("NVIDIA L4", 58, "gpu"))
    with jax.sharding.use_abstract_mesh(card):
        assert not machine.trusts()
    assert "no such card" in warnings(caplog)[0]


HOST = """
import sys
import jax
from jax.sharding import AbstractDevice
from flaxmodels.ops import trials, trust
from flaxmodels.ops.trials import Verdict

address, host = sys.argv[1], int(sys.argv[2])
assert address.startswith("127.0.0.1:")
jax.distributed.initialize(
    address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address
)
trust.target_device = lambda: AbstractDevice("cpu", 1, "gpu")
trust._verdicts = lambda *_, **__: {
    name: Verdict("it is wrong" if (host, name) == (1, "hopper") else None)
    for name in trust.KERNELS
}

@jax.jit
@lambda function: jax.shard_map(function, in_specs=jax.P(), out_specs=jax.P())
def program(x):
    mesh = jax.sharding.get_abstract_mesh()
    print("uses", *(name for name in trust.KERNELS if trust.is_trusted(name, mesh)))
    return x

with jax.set_mesh(jax.make_mesh((2,), ("fsdp",))):
    program(0)
"""


def test_all_hosts_leave_out_what_one_of_them_doubts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, address, n], **pipes) for n in "01"]
    printed = [host.communicate(timeout=120)[0] for host in hosts]
    assert all("uses fused cudnn\n" in each for each in printed), printed
    assert "hopper (it did not pass on host 1)" in printed[0]
    assert "hopper (it is wrong)" in printed[1]


@pytest.mark.parametrize(("program", "status"), [(PASSES, 0), ("sys.exit('no memory')", 1)])
def test_doctor_checks_anew_and_names_a_failure(machine, monkeypatch, capsys, program, status):
    machine.check_with("sys.exit(1)" if status == 0 else PASSES)
    machine.trusts()
    machine.check_with(program)
    monkeypatch.setattr("flaxmodels.diagnosis.WORKLOADS", ())
    found, printed, _ = run_command(capsys, "doctor")
    assert found == status and machine.trusts() == (status == 0)
    assert ("cudnn: its check crashed: no memory" if status else "cudnn: ok") in printed


def test_checks_that_do_not_fit_side_by_side_run_one_at_a_time(machine, monkeypatch):
    machine.install_card(HOPPER)
    monkeypatch.setattr(hopper, "unavailable", lambda dtype: None)
    memory = str(machine.folder / "memory")
    machine.check_with(
        f"import time; os.mkdir({memory!r}); time.sleep(.5); os.rmdir({memory!r}); {PASSES}"
    )
    assert all(machine.trusts(name) for name in trust.KERNELS) and len(machine.checks) > 3


def test_drawing_weights_starts_no_check(machine):
    model, _ = tiny_model("ultrabert", "none", dtype="bfloat16")
    with as_on_a_gpu(), mock.patch.object(trust, "_trusted_here", return_value=set()) as asked:
        params = jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 8), int))
        assert not asked.called
        jax.eval_shape(model.apply, params, np.ones((1, 8), int))
        assert asked.called
