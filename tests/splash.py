"""Runs splash attention on the CPU, in Pallas's TPU interpreter."""

import contextlib
import functools
from unittest import mock

import jax
import pytest

from flaxmodels.ops import tpu


@contextlib.contextmanager
def splash_kernels():
    """Within this, `backend="tpu"` runs: on the chip if there is one, or else interpreted."""
    if jax.default_backend() == "gpu":
        pytest.skip("splash attention is interpreted on the CPU")
    if jax.default_backend() == "tpu":
        yield
        return
    with (
        mock.patch.object(tpu, "attend", functools.partial(tpu.attend, interpret=True)),
        mock.patch("flaxmodels.attention.backends.target_device") as target,
    ):
        target.return_value.platform = "tpu"
        yield
