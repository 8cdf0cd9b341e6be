"""Runs the Hopper kernels on the CPU, in Mosaic GPU's interpreter, where a race raises."""

import contextlib
from unittest import mock

import jax
import pytest
from jax.sharding import AbstractDevice

from flaxmodels.ops import hopper


@contextlib.contextmanager
def hopper_kernels():
    """Within this, the kernels are available: on the card if there is one, or else interpreted."""
    if jax.default_backend() != "cpu":
        if reason := hopper.unavailable("bfloat16"):
            pytest.skip(reason)
        yield
        return
    if jax.__version_info__ < (0, 12, 2):
        pytest.skip("Mosaic GPU's interpreter needs jax 0.12.2")
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # With two multiprocessors, each takes several tiles.
    card = AbstractDevice("NVIDIA H100", 2, "gpu")
    with (
        mock.patch("flaxmodels.ops.hopper.compute_capability", return_value=(9, 0)),
        mock.patch("flaxmodels.ops.hopper.pipeline.target_device", return_value=card),
        mock.patch("flaxmodels.ops.hopper.rowwise.target_device", return_value=card),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
