"""The parts of a run on an accelerator, the most important first."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness.setting import device, inputs_folder, is_rehearsal, target

_TESTS = (
    "tests/attention/test_whole_models.py",
    "tests/attention/test_backends.py",
    "tests/ops/test_hopper.py",
)
# The tests time nothing, so the compiler need not search for its fastest matmuls.
_QUICK_GPU_COMPILER = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
NAMES = "inference", "training", "attention", "tests", "decoding"


@dataclasses.dataclass(frozen=True)
class Part:
    """A command with a log of its own.

    Attributes:
        share: how long it should take, relative to the other parts.
        is_benchmark: whether the command is `python -m benchmarks`, and takes its options.
    """

    name: str
    command: Sequence[str]
    share: float
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_benchmark: bool = False


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def benchmarks(results: Path, *arguments: object) -> list[str]:
    """Returns a command of the benchmarks, for this run's device and files."""
    shared = f"--device={target()}", f"--inputs={inputs_folder().parent}", f"--results={results}"
    return python("benchmarks", *shared, *["--rehearse"] * is_rehearsal(), *arguments)


def chosen_parts(names: Sequence[str], results: Path) -> list[Part]:
    """Returns `doctor`, whose verdict on the kernels later processes reuse, and then `names`."""

    def timed(name: str, share: float, parallel: int, *selection: str) -> Part:
        # Contestants compile side by side, as many as the GPU holds, and are timed in turn.
        parallel = min(parallel, 2 * (os.cpu_count() or 1) // (1 + is_rehearsal()))
        options = f"--parallel={parallel}", f"--seconds={0 if is_rehearsal() else 0.5}"
        return Part(name, benchmarks(results, *options, *selection), share, is_benchmark=True)

    parts = [
        # Past 512 tokens, SDPA's dense masks lose to flex attention, compiled or not.
        timed("inference", 4, 16, "^inference/", "--skip=(8192|32768)-.*sdpa-compiled"),
        timed("training", 5, 2, "^training/.*-bfloat16/", "--skip=sdpa-compiled"),
        timed("attention", 3, 22, "^attention/"),
        _tests(),
        timed("decoding", 3, 3, "^decoding/gemma-2b-bfloat16-1x-decode/"),
    ]
    by_name = {part.name: part for part in parts}
    doctor = Part("doctor", python("flaxmodels", "doctor"), 3)
    return [doctor, *(by_name[name] for name in dict.fromkeys(names))]


def _tests() -> Part:
    # Verbose output names each failure as it happens, so that a run that is cut short still tells.
    command = python("pytest", "--verbose", "--tb=short", "-p", "no:cacheprovider", *_TESTS)
    if target() == "cuda":  # Only one process can hold a TPU.
        workers = min(os.cpu_count() or 1, 2 if is_rehearsal() else 14)
        command += [f"--numprocesses={workers}", "--dist=worksteal"]
    if is_rehearsal():
        command += ["-k", "only_itself and xla"]
    return Part(
        "tests", command, 3, {"XLA_FLAGS": _QUICK_GPU_COMPILER} if device() == "cuda" else {}
    )
