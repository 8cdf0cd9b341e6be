"""Compiles a model's forward pass: for few shapes, and with options that suit the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AbstractDevice

from flaxmodels.ops import compiler
from flaxmodels.ops.device import target_device


def jit_inference(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """Returns `jax.jit(function, **jit_options)` with the compiler options for inference."""
    plain = jax.jit(function, **jit_options)

    @functools.cache
    def tuned(target: AbstractDevice) -> Callable[..., Any]:
        options = compiler.options("inference", target)
        return jax.jit(function, compiler_options=options, **jit_options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost jit may set the compiler's options.
        return (plain if _is_tracing() else tuned(target_device()))(*args, **kwargs)

    return call


def power_of_two(size: int) -> int:
    """Returns the least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def bucket_length(length: int) -> int:
    """Returns the length to pad `length` to, since each new shape costs a compilation.

    The lengths are 16, 32, 48, 64, 96, ..., 384, 512, 640, 768, ...: finer as padding costs more.
    """
    ceiling = max(power_of_two(length), 16)
    step = max(ceiling // (4 if ceiling <= 512 else 8), 16)
    return max(-(-length // step), 1) * step


def _is_tracing() -> bool:
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()
