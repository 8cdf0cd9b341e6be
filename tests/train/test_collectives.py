"""How the embedding tables' gradients cross devices, read from the partitioned program."""

import math
import re

import jax
import numpy as np
import pytest

from flaxmodels.configs.run_files import load_run_config
from flaxmodels.sharding import make_mesh
from flaxmodels.train import TrainStep, step
from flaxmodels.train.planning.random_batches import random_batch
from tests.train.tiny import tiny_config

pytestmark = pytest.mark.usefixtures("quick_compile")

# No other axis of these models is as long as the vocabulary.
VOCABULARY, WIDTH, FSDP = 302, 16, 4
SIZES = {"model.vocab_size": VOCABULARY, "model.hidden_size": WIDTH, "batch_size": 32}
COLLECTIVE = re.compile(r"= (.*) (all-reduce|reduce-scatter|all-to-all|collective-permute)\(")


def config_of(family, accumulation):
    settings = SIZES | {"accumulation": accumulation}
    if family == "mlm":
        return tiny_config(settings)
    small = {"model.num_hidden_layers": 1, "data.length": 16, "optimizer.name": "adamw"}
    return load_run_config("tiny-clm", settings | small | {"attention": "reference"})


def table_traffic(program):
    """Lists (operation, values received, whether in a loop) for each table that is reduced."""
    found = []
    for computation in program.as_text().split("\n}\n"):
        in_loop = not re.search("^ENTRY", computation, re.MULTILINE)
        for results, operation in COLLECTIVE.findall(computation):
            shapes = [[*map(int, x.split(","))] for x in re.findall(r"\[([\d,]+)\]", results)]
            found += [(operation, math.prod(x), in_loop) for x in shapes if VOCABULARY in x[:-1]]
    return sorted(found)


def first_step(config, mesh):
    """The step's compiled program, and Adam's first moments, which are a tenth of the gradient."""
    train_step = TrainStep(config, mesh)
    program = train_step.lower().compile()
    state, _ = program(
        train_step.init_state(), random_batch(config, train_step.objective, train_step.layout)
    )
    return program, jax.device_get(state.optimizer[0].mu)


@pytest.mark.parametrize(
    ("family", "tables", "accumulation", "has_room"),
    [
        ("mlm", 3, 2, True),
        ("gemma", 1, 2, True),
        pytest.param("mlm", 3, 1, True, marks=pytest.mark.slow),
        pytest.param("gemma", 1, 1, True, marks=pytest.mark.slow),
        pytest.param("gemma", 1, 2, False, marks=pytest.mark.slow),
    ],
)
def test_each_tables_gradient_crosses_once_as_shards(
    monkeypatch, family, tables, accumulation, has_room
):
    if not has_room:
        monkeypatch.setattr(step, "usable_bytes", lambda mesh: 4 * VOCABULARY * WIDTH)
    config = config_of(family, accumulation)
    program, moments = first_step(config, make_mesh(replica=2, fsdp=FSDP))
    shard, in_loop = VOCABULARY * WIDTH // FSDP, not has_room
    # The sum is scattered over fsdp, and then only a device's shard crosses the replicas.
    expected = [("all-reduce", shard, in_loop), ("reduce-scatter", shard, in_loop)]
    assert table_traffic(program) == sorted(tables * expected)
    # Only tables are gathered along the vocabulary, and never another device's logits.
    gathered = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\(", program.as_text())
    assert {x for x in gathered if str(VOCABULARY) in x.split(",")} == {f"{VOCABULARY},{WIDTH}"}

    _, alone = first_step(config, make_mesh(devices=jax.devices()[:1]))
    for ours, theirs in zip(*map(jax.tree.leaves, (moments, alone)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())
