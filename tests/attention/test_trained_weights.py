"""ModernBERT-base embeds packed SciFact abstracts through the accelerators' kernels.

Interpreters are slow, so on a CPU the model is cut to $FLAXMODELS_TEST_DEPTH layers, by default
one global and two banded ones.
"""

import dataclasses
import itertools
import json
import os
from unittest import mock

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.attention import backends
from tests.support.checkpoints import MODERNBERT, published
from tests.support.hopper import hopper_kernels
from tests.support.splash import splash_kernels

pytestmark = pytest.mark.slow

DEPTH = int(os.environ.get("FLAXMODELS_TEST_DEPTH", 3 if jax.default_backend() == "cpu" else 22))


def embeddings(texts, dtype, backend):
    m = fm.load(published(MODERNBERT), head="none", dtype=dtype, attention=backend)
    config = m.config.replace(num_hidden_layers=DEPTH, layer_types=m.config.layer_types[:DEPTH])
    params = m.params | {"layers": jax.tree.map(lambda x: x[: DEPTH - 1], m.params["layers"])}
    m = dataclasses.replace(m, model=m.model.clone(config=config), params=params)
    # On a CPU the pipeline would use other threads, and only this one interprets kernels.
    with mock.patch("flaxmodels.pipelines.running.target_device"):
        return fm.pipeline("embedding", m)(texts)


@pytest.mark.parametrize(
    ("backend", "kernels"), [("hopper", hopper_kernels), ("tpu", splash_kernels)]
)
def test_the_error_is_that_of_bfloat16(shared, backend, kernels):
    with (shared / "data/scifact/corpus.jsonl").open() as lines:
        abstracts = [json.loads(line)["text"] for line in itertools.islice(lines, 200)]
    by_length = sorted(abstracts, key=len)
    texts = [by_length[120], by_length[0], by_length[1]]

    with kernels(), mock.patch.object(backends, "run", wraps=backends.run) as run:
        found = embeddings(texts, "bfloat16", backend)
    calls = [call.args for call in run.call_args_list if call.args[0] != "reference"]
    assert {name for name, *_ in calls} == {backend}
    shapes = {query.shape[:2] for _, query, *_ in calls}
    assert sum(rows for rows, _ in shapes) < len(texts), "some texts should share a row"

    expected = embeddings(texts, "float32", "reference")
    ours, plain = (
        np.linalg.norm(x - expected) / np.linalg.norm(expected)
        for x in (found, embeddings(texts, "bfloat16", "reference"))
    )
    print(
        f"{backend}, {DEPTH} layers, rows {shapes}: error {ours:.2e}; the reference's {plain:.2e}"
    )
    assert ours < 1.25 * plain
