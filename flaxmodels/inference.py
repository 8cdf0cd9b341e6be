"""`jax.jit` for a model's forward pass, with the compiler's settings that suit it on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from flaxmodels import cpu_matmul
from flaxmodels.hardware import target_device

_CPU_OPTIONS = {
    # A layer's matrix is copied out of its stack before use. This schedule copies each one last
    # thing, into one buffer that stays in cache; the default copies a whole group of layers first.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Or jax 0.10 widens all bfloat16 weights to float32 ahead of the scan, on every call, and drops
    # the barrier of `cpu_matmul.computed_once` before it can act.
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion,cse_barrier_expander",
}


def jit_inference(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit(function, **jit_options)`, but faster on a CPU, above all on short inputs."""
    plain = jax.jit(function, **jit_options)

    @functools.cache
    def for_cpu() -> Callable[..., Any]:
        options = _CPU_OPTIONS | cpu_matmul.compiler_options()
        return jax.jit(function, compiler_options=options, **jit_options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost jit may set the compiler's options.
        is_tuned = target_device().platform == "cpu" and not _is_tracing()
        return (for_cpu() if is_tuned else plain)(*args, **kwargs)

    return call


def _is_tracing() -> bool:
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()
