"""Settings and fixtures for every test. This file imports without torch."""

import os
import sys
from pathlib import Path

import jax
import pytest

# This shapes the CPU platform only: where there is a GPU, it stays the default device.
jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# For `benchmarks`. The checkout goes last, or its flaxmodels folder would hide an installed wheel.
sys.path.append(str(Path(__file__).resolve().parents[1]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def quick_compile(request, monkeypatch):
    """Compiles CPU programs up to 8 times sooner, into slower code: for tests of tiny models.

    A test that is marked `optimized` is exempt, and so checks the very program that users run.
    """
    if jax.default_backend() != "cpu" or request.node.get_closest_marker("optimized"):
        yield
        return
    if jax.__version_info__ < (0, 11):
        _turn_off_fusion_emitters(monkeypatch)
    earlier = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", earlier)


def _turn_off_fusion_emitters(monkeypatch):
    """Compiles four times sooner still on jax 0.10, which has no public switch for one test."""
    from jax._src import compiler

    usual = compiler.get_compile_options

    def options(*args, env_options_overrides=None, **kwargs):
        overrides = {"xla_cpu_use_fusion_emitters": False} | (env_options_overrides or {})
        return usual(*args, env_options_overrides=overrides, **kwargs)

    monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data: `shared` beside the checkout or in it, or $FLAXMODELS_SHARED."""
    root = Path(__file__).resolve().parents[1]
    for folder in (os.environ.get("FLAXMODELS_SHARED"), root.parent / "shared", root / "shared"):
        if folder and Path(folder).is_dir():
            return Path(folder)
    return pytest.skip("needs the outside data in ../shared")


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Makes gs:// a local folder for epath, fsspec, Orbax and TensorStore alike.

    Its value lists each ranged read as (path, bytes).
    """
    import fsspec
    from etils.epath import backend
    from fsspec.implementations.dirfs import DirFileSystem
    from fsspec.implementations.local import LocalFileSystem
    from orbax.checkpoint._src.path import gcs_utils

    root, reads = tmp_path / "cloud", []
    (root / "bucket").mkdir(parents=True)

    class Bucket(DirFileSystem):
        protocol, cachable = ("gs", "gcs"), False

        def __init__(self, **options):
            super().__init__(str(root), LocalFileSystem(auto_mkdir=True))

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).removeprefix("gs://").rstrip("/")

        def open(self, path, mode="rb", **options):
            assert "a" not in mode, "A bucket's files cannot grow."
            return super().open(path, mode, **options)

        def cat_file(self, path, start=None, end=None):
            reads.append((path, end - start))
            return super().cat_file(path, start=start, end=end)

    def kvstore(path):
        return {"driver": "file", "path": f"{root}/{Bucket._strip_protocol(path)}"}

    for name in Bucket.protocol:
        monkeypatch.setitem(fsspec.get_filesystem_class.__globals__["_registry"], name, Bucket)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: Bucket())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", kvstore)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    for client in ("_get_storage_client", "_get_storage_control_client"):
        monkeypatch.setattr(gcs_utils, client, lambda: pytest.fail("This would reach the cloud."))
    return reads
