"""Checks every attention back end against the reference, on the devices at hand."""

import dataclasses
import functools
import platform
import timeit
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from flaxmodels import sharding
from flaxmodels.attention import Window, attention, backends
from flaxmodels.attention.api import checked_spec

# Of the norm of the difference from the float32 reference, over the norm of the reference.
TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2}

_PACKAGES = ("flax", "jax", "jaxlib", "libtpu", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    dtype: str
    window: Window | None = None
    packed: bool = False
    kv_heads: int = 6
    soft_cap: float | None = None


WORKLOADS = (
    Workload("band", "bfloat16", (128, 128)),
    Workload("global", "bfloat16"),
    Workload("global, packed", "bfloat16", packed=True),
    Workload("causal window, grouped, capped", "bfloat16", (255, 0), kv_heads=3, soft_cap=2.0),
    Workload("band, packed", "float32", (128, 128), packed=True),
)


@dataclasses.dataclass(frozen=True)
class Check:
    """One back end on one workload. `status` is "ok", "failed" or "unsupported"."""

    workload: str
    dtype: str
    backend: str
    is_auto: bool
    status: str
    reason: str | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    milliseconds: float | None = None  # Forward and backward.


def environment() -> dict[str, Any]:
    """This host's devices, and the versions of what drives them."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        for installed in metadata.distributions(name=name):
            versions[name] = installed.version
    return {"devices": [device.device_kind for device in jax.local_devices()], "versions": versions}


def check_backends() -> Iterator[Check]:
    """Runs each workload, forward and backward, with a row of the batch on each local device."""
    mesh = sharding.make_mesh(devices=jax.local_devices())
    for workload in WORKLOADS:
        with jax.set_mesh(mesh):
            checks = list(_check_workload(workload, mesh))
        yield from checks


def _check_workload(workload: Workload, mesh: jax.sharding.Mesh) -> Iterator[Check]:
    device = mesh.devices.flat[0]
    length = 500 if device.platform == "cpu" else 2000
    rng = np.random.default_rng(0)
    by_row = NamedSharding(mesh, PartitionSpec(sharding.RULES["batch"]))
    operands = [
        jax.device_put(
            rng.normal(size=(mesh.size, length, heads, 128)).astype(workload.dtype), by_row
        )
        for heads in (6, workload.kv_heads, workload.kv_heads, 6)
    ]
    options: dict[str, Any] = {"window": workload.window, "soft_cap": workload.soft_cap}
    if workload.packed:
        # Three texts, then padding.
        options["segment_ids"] = (1 + np.arange(length)[None] // (0.3 * length)) % 4

    def compiled(backend: str) -> Callable[..., tuple[jax.Array, ...]]:
        def output_and_gradients(*operands: jax.Array) -> tuple[jax.Array, ...]:
            attend = functools.partial(attention, backend=backend, **options)
            output, pull_back = jax.vjp(attend, *operands[:3])
            return output, *pull_back(operands[3])

        return jax.jit(output_and_gradients)

    expected = compiled("reference")(*(x.astype(jnp.float32) for x in operands))
    call = operands[0], operands[1], checked_spec(*operands[:2], **options)
    picked = backends.choose("auto", *call)
    for backend in ("xla", *backends.FASTEST_FIRST.get(device.platform, ())):
        check = functools.partial(Check, workload.name, workload.dtype, backend, backend == picked)
        if backend != "xla" and (reason := backends.refusal(backend, *call)):
            yield check("unsupported", reason)
            continue
        run = functools.partial(compiled(backend), *operands)
        try:
            errors = [_error(*pair) for pair in zip(run(), expected, strict=True)]
        except Exception as error:  # A kernel that does not compile is a finding like any other.
            yield check("failed", f"{type(error).__name__}: {error}")
            continue
        limit = TOLERANCES[workload.dtype]
        reason = None if np.max(errors) <= limit else f"its error is above {limit:g}"
        seconds = min(timeit.repeat(lambda run=run: jax.block_until_ready(run()), number=1))  # type: ignore[misc]
        yield check(
            "failed" if reason else "ok",
            reason,
            errors[0],
            float(np.max(errors[1:])),
            1e3 * seconds,
        )


def _error(actual: jax.Array, expected: jax.Array) -> float:
    wanted = np.asarray(expected)
    return float(np.linalg.norm(np.asarray(actual, np.float32) - wanted) / np.linalg.norm(wanted))
