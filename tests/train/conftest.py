import jax
import pytest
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
