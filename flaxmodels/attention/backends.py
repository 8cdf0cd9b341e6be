"""Chooses the back end for a call, and runs kernels on each device's share of it."""

import functools
import importlib
from types import ModuleType

import jax

from flaxmodels.errors import UserError
from flaxmodels.ops.device import target_device
from flaxmodels.ops.mask import Spec
from flaxmodels.ops.per_device import attend_on_each_device, mesh_of
from flaxmodels.ops.trust import is_trusted

# Modules with `attend`. Kernels serve only some calls, and say which through `unsupported`.
PORTABLE = ("reference", "xla")
FASTEST_FIRST = {"tpu": ("tpu",), "gpu": ("hopper", "cudnn")}
KERNELS = (*FASTEST_FIRST["tpu"], *FASTEST_FIRST["gpu"])
_MODULES = {
    "reference": "attention.reference",
    "xla": "attention.xla",
    "tpu": "ops.tpu",
    "hopper": "ops.hopper.attention",
    "cudnn": "ops.cudnn",
}
NAMES = ("auto", "gpu", *PORTABLE, *KERNELS)


def choose(backend: str, query: jax.Array, key: jax.Array, spec: Spec) -> str:
    """Returns the back end for a call. "auto", "gpu" and "tpu" fall back to xla; others refuse."""
    if backend not in NAMES:
        raise UserError(f"Unknown attention back end {backend!r}. Choose from {', '.join(NAMES)}.")
    if backend in PORTABLE:
        return backend
    platform = target_device().platform
    if backend in ("auto", "gpu", "tpu"):
        if backend not in ("auto", platform):
            raise UserError(f"The {backend} attention back end cannot run on a {platform}.")
        able = (x for x in FASTEST_FIRST.get(platform, ()) if not refusal(x, query, key, spec))
        return next((x for x in able if backend != "auto" or is_trusted(x, mesh_of(query))), "xla")
    if reason := refusal(backend, query, key, spec):
        raise UserError(f"The {backend} attention back end cannot serve this call: {reason}.")
    return backend


def refusal(kernel: str, query: jax.Array, key: jax.Array, spec: Spec) -> str | None:
    """Returns why `kernel` cannot serve this call, or None if it can."""
    return _module(kernel).unsupported(query, key, spec)


def run(name: str, query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    """Serves a call with the back end that `choose` named."""
    attend = _module(name).attend
    if name in PORTABLE:
        return attend(query, key, value, spec)
    if name == "cudnn":
        attend = functools.partial(attend, otherwise=_module("xla").attend)
    return attend_on_each_device(attend, query, key, value, spec)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"flaxmodels.{_MODULES[name]}")
