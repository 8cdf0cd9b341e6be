"""Settings and fixtures for every test. This file imports without torch."""

import os
from pathlib import Path

import jax
import pytest

# This shapes the CPU platform only: where there is a GPU, it stays the default device.
jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def quick_compile(monkeypatch):
    """Compiles CPU programs up to 8 times sooner, into slower code: for tests of tiny models."""
    from jax._src import compiler

    quick = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):
        quick["xla_cpu_use_fusion_emitters"] = False
    usual = compiler.get_compile_options

    def options(*args, env_options_overrides=None, **kwargs):
        return usual(*args, env_options_overrides=quick | (env_options_overrides or {}), **kwargs)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data: `shared` beside the checkout or in it, or $FLAXMODELS_SHARED."""
    root = Path(__file__).resolve().parents[1]
    for folder in (os.environ.get("FLAXMODELS_SHARED"), root.parent / "shared", root / "shared"):
        if folder and Path(folder).is_dir():
            return Path(folder)
    return pytest.skip("needs the outside data in ../shared")
