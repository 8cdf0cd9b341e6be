"""Every option that we give XLA. Each is tried first, since a new jax may drop any of them."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, Literal

import jax
from jax.sharding import AbstractDevice

from flaxmodels.ops import tpu
from flaxmodels.ops.device import cpu_has, local_device

logger = logging.getLogger(__name__)

Job = Literal["inference", "training", "initialization", "check"]
Options = Mapping[str, bool | int | str]

_GPU: Options = {
    # Only cuBLAS always adds the residual stream, or a gradient, as it writes a product. It also
    # reads a layer's weights and keys in their stack, where Triton's matmul is given a copy.
    "xla_gpu_enable_triton_gemm": False,
    # Merging two products with a common operand first copies their other operands together.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
_OPTIONS: dict[tuple[str, Job], Options] = {
    ("cpu", "inference"): {
        # A layer's matrix is copied out of its stack before use. This schedule copies each one last
        # thing, into one buffer that stays in cache; the default copies a whole group first.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # Or jax 0.10 widens all bfloat16 weights to float32 ahead of the scan, on every call, and
        # drops the barrier of `cpu_matmul.computed_once` before it can act.
        "xla_disable_hlo_passes": "while-loop-invariant-code-motion,cse_barrier_expander",
    },
    # Optimizing the random draws would take a CPU as long as compiling the step.
    ("cpu", "initialization"): {"xla_backend_optimization_level": 1},
    ("gpu", "inference"): _GPU,
    # The check of the kernels times nothing, so the compiler need not search for fast matmuls.
    ("gpu", "check"): {**_GPU, "xla_gpu_autotune_level": 0},
    # Slice fusion runs a kernel twice if its result is both used and kept for the backward pass.
    ("gpu", "training"): {**_GPU, "xla_gpu_enable_dynamic_slice_fusion": False},
}
# XLA's older matmul library is the faster one on x86 in float32.
_WITHOUT_BFLOAT16: Options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


def options(job: Job, target: AbstractDevice | None, more: Options | None = None) -> dict[str, Any]:
    """Returns the compiler options for `job` on `target`, less those that this jax does not know.

    Args:
        job: what the program does.
        target: the device that it is compiled for, which may be absent from this host.
        more: further options, which take precedence and are tried likewise.
    """
    if target is None:
        return {}
    wanted: dict[str, Any] = dict(_OPTIONS.get((target.platform, job), {}))
    if target.platform == "cpu" and cpu_has("avx2") and not cpu_has("bf16"):
        wanted |= _WITHOUT_BFLOAT16
    wanted |= {**tpu.compiler_options(job, target), **(more or {})}
    # All of XLA's back ends know the GPU's options, but only a TPU knows its own.
    device = local_device(target) or jax.local_devices()[0]
    return dict(_accepted(tuple(wanted.items()), device))


@functools.cache
def _accepted(wanted: tuple[tuple[str, bool | int | str], ...], device: jax.Device) -> Options:
    if not wanted:
        return {}
    try:
        with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(device):
            jax.jit(jax.lax.neg).lower(1.0).compile(dict[str, Any](wanted))
    except jax.errors.JaxRuntimeError as error:
        if len(wanted) > 1:
            return {name: value for name, value in wanted if _accepted(((name, value),), device)}
        logger.debug(f"The compiler option {wanted[0][0]} is left out: {error}")
        return {}
    return dict(wanted)
