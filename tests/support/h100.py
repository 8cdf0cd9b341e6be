"""H100s to compile for, where the CUDA build of jax is installed."""

import importlib.util

import pytest


def absent_h100s(count):
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        pytest.skip("needs the CUDA build of jax")
    from benchmarks.estimate import h100

    return h100.absent_h100s(count)
