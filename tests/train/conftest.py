import fsspec
import jax
import pytest
from etils.epath import backend
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from jax.experimental.compilation_cache import compilation_cache

from tests.train import tiny


@pytest.fixture(scope="session")
def compilations(tmp_path_factory):
    return tmp_path_factory.mktemp("compilations")


@pytest.fixture(scope="module")
def cached_compilations(compilations):
    """Runs build the same few programs again and again."""
    settings = {
        "jax_compilation_cache_dir": str(compilations),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    earlier = {name: getattr(jax.config, name) for name in settings}
    for values in (settings, earlier):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "documents.jsonl"
    path.write_text(tiny.json_lines(tiny.documents()), "utf-8")
    return path


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Makes gs:// a local folder for epath, fsspec, Orbax and TensorStore alike.

    Its value lists each ranged read as (path, bytes).
    """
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
