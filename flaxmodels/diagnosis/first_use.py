"""Holds one GPU kernel to the float32 reference, forward and backward, before `auto` uses it.

`ops.trials` runs this as a program, with the kernel, the card's number and kind, and a time limit.
"""

import functools
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.attention import attention, backends
from flaxmodels.attention.api import checked_spec
from flaxmodels.layers.activations import activate
from flaxmodels.layers.rope import Rotation, apply_rope, rotate
from flaxmodels.ops import compiler, trials
from flaxmodels.ops.cudnn.samples import SAMPLES, Sample
from flaxmodels.ops.device import target_device
from flaxmodels.ops.norm import Normalization

# Of each vector's error, over its own length plus the usual one. Rounding makes up to half of
# this. An error over a whole array would hide a fault in a single tile.
TOLERANCE = 0.03
# A race need not show at the first try.
_RUNS = 3


class Case(NamedTuple):
    """A kernel and its reference, as functions of the `operands`. The reference gets float32."""

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    operands: Sequence[np.ndarray]


def cases(kernel: str, small: bool = False) -> Iterator[Case]:
    """Yields the cases for one of `ops.trust.KERNELS`. `small` ones suit an interpreter."""
    if kernel == "fused":
        return _fused_cases(*((1, 384, 256) if small else (8, 1024, 768)))
    if kernel == "cudnn":
        return _attention_cases(kernel, SAMPLES | {"packed, in float16": SAMPLES["packed"]})
    return _attention_cases(kernel, _hopper_samples(small))


def errors(cases: Sequence[Case]) -> Iterator[float]:
    """Yields each case's largest error, in its result and in its gradients."""
    options = compiler.options("check", target_device())
    with ThreadPoolExecutor() as pool:
        # Programs compile in the background while the next ones are traced.
        programs = [
            pool.submit(
                jax.jit(functools.partial(error, case)).lower(case.operands).compile, options
            )
            for case in cases
        ]
        for case, program in zip(cases, programs, strict=True):
            runs = 1 if target_device().platform == "cpu" else _RUNS
            yield float(np.max([program.result()(case.operands) for _ in range(runs)]))


def error(case: Case, operands: Sequence[jax.Array]) -> jax.Array:
    """Returns the largest error of one case. This is the program that runs on the card."""
    expected, pull_back = jax.vjp(case.reference, *(x.astype(jnp.float32) for x in operands))
    found, kernels_pull_back = jax.vjp(case.kernel, *operands)
    # Any pattern serves as the result's gradient, provided that both sides get the same values.
    d_found = jax.tree.map(lambda y: _pattern(y.shape).astype(y.dtype), found)
    d_expected = jax.tree.map(lambda d: d.astype(jnp.float32), d_found)

    def largest(actual: jax.Array, wanted: jax.Array) -> jax.Array:
        lengths = jnp.linalg.norm(wanted, axis=-1)
        usual = jnp.sqrt(jnp.square(lengths).mean())
        errors = jnp.linalg.norm(actual - wanted, axis=-1) / (lengths + usual)
        return jnp.nan_to_num(errors, nan=jnp.inf).max()

    # Without gradients, the kernels are other ones.
    actual = case.kernel(*operands), found, kernels_pull_back(d_found)
    by_array = jax.tree.map(largest, actual, (expected, expected, pull_back(d_expected)))
    return jnp.stack(jax.tree.leaves(by_array)).max()


def _pattern(shape: tuple[int, ...]) -> jax.Array:
    """Returns scattered values that every float dtype holds exactly, and that compile quickly."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) * np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> 15) * np.uint32(0x85EBCA6B)
    return (bits >> 25).astype(jnp.float32) / 32 - 2


def _hopper_samples(small: bool) -> dict[str, Sample]:
    """These take the published models' tilings, in more tiles than a card has multiprocessors."""
    # A long row has tiles of three strips, the last of which moves back. A short one has two.
    rows, long, short, heads = (1, 384, 256, 2) if small else (6, 1280, 512, 6)

    def sample(length: int, head_dim: int, packed: bool, **options: Any) -> Sample:
        tokens, key_heads = length - 31 * packed, heads // 2 if "soft_cap" in options else heads
        if packed:
            ids = 1 + np.arange(tokens) // (97 + 300 * np.arange(rows)[:, None])
            options["segment_ids"] = ids * (np.arange(tokens) < tokens - 20)
        return Sample((rows, tokens, heads, head_dim), (rows, tokens, key_heads, head_dim), options)

    return {
        "packed band": sample(long, 128, True, window=(128, 128)),
        "packed": sample(long, 128, True),
        "short band": sample(short, 128, False, window=(128, 128)),
        "packed band of narrow heads": sample(long, 64, True, window=(64, 64)),
        "short and packed, in float16": sample(short, 64, True),
        "capped causal window": sample(short, 256, True, window=(199, 0), soft_cap=5.0),
    }


def _attention_cases(backend: str, samples: dict[str, Sample]) -> Iterator[Case]:
    for name, (query, key, options) in samples.items():
        dtype = jnp.float16 if "float16" in name else jnp.bfloat16
        operands: Any = _drawn(dtype, query, key, key)
        spec = checked_spec(*operands[:2], **options)
        if not backends.refusal(backend, operands[0], operands[1], spec):
            kernel, reference = (
                functools.partial(attention, backend=each, **options)
                for each in (backend, "reference")
            )
            yield Case(name, kernel, reference, operands)


def _fused_cases(rows: int, length: int, width: int) -> Iterator[Case]:
    from flaxmodels.ops.hopper import layers

    shape, product = (rows, length, width), functools.partial(jnp.tensordot, precision="highest")

    def projections(x: jax.Array, *kernels: jax.Array, tables: Rotation) -> Any:
        return [apply_rope(product(x, kernel, 1), tables) for kernel in kernels]

    def mlp(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, name: str) -> Any:
        return product(activate(name, product(x, gate, 1)) * product(x, up, 1), down, 1)

    def with_weights(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [*_drawn(jnp.bfloat16, shape), *_drawn(jnp.bfloat16, *shapes, scale=width**-0.5)]

    for centered in (False, True):
        normalize = Normalization(1e-6, centered)
        x, scale = _drawn(jnp.float32, shape, (width,))
        yield Case(
            "layer norm" if centered else "RMS norm",
            functools.partial(layers.norm, normalize),
            lambda x, scale, normalize=normalize: normalize(x, scale)[0],
            [x + 1, scale],
        )
    for head_dim, table_rows in ((128, 1), (64, rows)):
        (angles,) = _drawn(jnp.float32, (table_rows, length, head_dim // 2), scale=3)
        tables: Any = Rotation(np.cos(angles), np.sin(angles))
        yield Case(
            f"RoPE on heads of {head_dim}",
            lambda x, *w, tables=tables: layers.rotated_projections(rotate, x, [*w], [*tables]),
            functools.partial(projections, tables=tables),
            with_weights(*[(width, width // head_dim, head_dim)] * 2),
        )
    for name in layers.ACTIVATIONS:
        yield Case(
            f"MLP with {name}",
            lambda x, *w, name=name: layers.gated_mlp(name, jnp.float32, x, [*w]),
            functools.partial(mlp, name=name),
            with_weights(*[(width, width + 128)] * 2, (width + 128, width)),
        )


def _drawn(dtype: Any, *shapes: tuple[int, ...], scale: float = 1.0) -> list[np.ndarray]:
    rng = np.random.default_rng(shapes[0])
    return [(scale * rng.standard_normal(shape, np.float32)).astype(dtype) for shape in shapes]


def verdict(kernel: str, small: bool = False) -> str:
    """Runs a kernel's cases, and returns the line that tells `ops.trials` how they went."""
    if not (chosen := list(cases(kernel, small))):
        raise RuntimeError("it takes none of the cases")
    for case, found in zip(chosen, errors(chosen), strict=True):
        if not found <= TOLERANCE:
            return f"{trials.WRONG}its error on the case '{case.name}' is {found:.2g}"
    return trials.PASSED


def main(kernel: str, number: str, kind: str, seconds: str) -> None:
    """Prints the verdict on a kernel, or an error with its gist as the last line, and exits."""
    # Even if the caller has been killed, a kernel that hangs must not keep the card for ever.
    signal.alarm(math.ceil(float(seconds)) + 5)
    jax.config.update("jax_cuda_visible_devices", number)
    status = 0
    try:
        if (found := target_device().device_kind) != kind:
            raise RuntimeError(f"it found the card {found}")
        line = verdict(kernel, small=target_device().platform == "cpu")
    except Exception as failure:
        traceback.print_exc()
        line, status = f"{type(failure).__name__}: {failure}".splitlines()[0], 1
    print(f"\n{line}", flush=True)
    os._exit(status)  # Unloading the libraries would only take time.


if __name__ == "__main__":
    main(*sys.argv[1:])
