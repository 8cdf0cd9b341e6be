"""Runs splash attention on the CPU, in Pallas's TPU interpreter, with all of its checks on.

The interpreter simulates the chip's memories and the pipeline that fills them. It raises on a read
out of bounds, fills fresh memory with NaN, and reports races between the two cores of a chip.
"""

import contextlib
import dataclasses
from unittest import mock

import jax
import pytest
from jax._src import callback, dispatch, effects
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice

CHECKS = pltpu.InterpretParams(
    detect_races=True,
    out_of_bounds_reads="raise",
    uninitialized_memory="nan",
    num_cores_or_threads=2,
)


@contextlib.contextmanager
def splash_kernels(device_kind="TPU v5p"):
    """Within this, `backend="tpu"` runs: on the chip if there is one, or else interpreted.

    Compile and run inside the context. A race fails the test by the time that the context ends.
    """
    if jax.default_backend() == "gpu":
        pytest.skip("splash attention is interpreted on the CPU")
    if jax.default_backend() == "tpu":
        yield
        return
    with pretending(device_kind), _interpreted():
        yield


@contextlib.contextmanager
def pretending(device_kind):
    """Within this, attention is traced as for a TPU of that kind."""
    chip = AbstractDevice(device_kind, 2, "tpu")
    with (
        mock.patch("flaxmodels.attention.backends.target_device", return_value=chip),
        mock.patch("flaxmodels.ops.tpu.tiling.target_device", return_value=chip),
    ):
        yield


@contextlib.contextmanager
def _interpreted():
    interpret, new_detector = interpreter.interpret_pallas_call, interpreter.RaceDetectionState
    detectors = []

    def kept_detector(*args, **kwargs):
        # Each kernel gets a new detector, which before jax 0.12 only prints what it finds.
        detectors.append(new_detector(*args, **kwargs))
        return detectors[-1]

    def adapted(*args, grid_mapping, compiler_params, interpret_params, name, **kwargs):
        # Mosaic takes the grid axes that `vmap` adds as parallel. The interpreter fails on them.
        if semantics := getattr(compiler_params, "dimension_semantics", None):
            semantics = ("parallel",) * len(grid_mapping.vmapped_dims) + tuple(semantics)
            compiler_params = dataclasses.replace(compiler_params, dimension_semantics=semantics)
        # Before jax 0.12, splash declares its accumulators as outputs that nothing reads, and the
        # detector rightly sees both cores write them. So only jax 0.12 checks splash for races.
        if jax.__version_info__ < (0, 12) and "splash" in (name or ""):
            interpret_params = dataclasses.replace(interpret_params, num_cores_or_threads=1)
        return interpret(
            *args,
            grid_mapping=grid_mapping,
            compiler_params=compiler_params,
            interpret_params=interpret_params,
            name=name,
            **kwargs,
        )

    # The interpreter works by callbacks, which `jax.checkpoint` refuses. Repeating these is safe.
    allowed = effects.remat_allowed_effects
    with_callbacks = allowed._effect_types | {callback.IOEffect, callback.OrderedIOEffect}
    with (
        mock.patch.object(interpreter, "interpret_pallas_call", adapted),
        mock.patch.object(interpreter, "RaceDetectionState", kept_detector),
        mock.patch.object(allowed, "_effect_types", with_callbacks),
        pltpu.force_tpu_interpret_mode(CHECKS),
    ):
        try:
            yield
            jax.effects_barrier()
        except BaseException:
            # A kernel that failed leaves its memory, and its error, to the next one.
            pltpu.reset_tpu_interpret_mode_state()
            dispatch.runtime_tokens.clear()
            raise
    assert not any(detector.races_found for detector in detectors), "RACE DETECTED: see the output"
