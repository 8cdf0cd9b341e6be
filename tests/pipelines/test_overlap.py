"""Batches overlap, and still come back in order."""

import dataclasses
import threading

import jax
import numpy as np
import pytest

from flaxmodels.pipelines.packing import PackedBatch
from flaxmodels.pipelines.running import overlapped
from flaxmodels.sharding import make_mesh
from tests.support.checkpoints import tiny_loaded


def batches(count, length=16):
    return ((PackedBatch(np.full((1, length), n), None, []), n) for n in range(count))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU")
def test_a_cpu_runs_two_batches_at_once():
    both = threading.Barrier(2, timeout=30)

    def launch(batch):
        both.wait()
        return lambda: [batch.input_ids[0, 0]]

    found = overlapped(tiny_loaded(), launch, batches(6))
    assert [(tag, results) for _, tag, results in found] == [(n, [n]) for n in range(6)]


@pytest.mark.parametrize(("devices", "length"), [(2, 16), (1, 8192)])
def test_sharded_and_large_batches_start_in_turn_under_the_mesh(devices, length):
    mesh = make_mesh(devices=jax.devices("cpu")[:devices])
    caller, events = threading.get_ident(), []

    def launch(batch):
        assert threading.get_ident() == caller
        assert jax.sharding.get_abstract_mesh().size == devices
        events.append(f"start {batch.input_ids[0, 0]}")
        return lambda: events.append(f"wait {batch.input_ids[0, 0]}")

    list(overlapped(dataclasses.replace(tiny_loaded(), mesh=mesh), launch, batches(3, length)))
    assert events == ["start 0", "start 1", "wait 0", "start 2", "wait 1", "wait 2"]


def test_an_error_in_a_batch_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(overlapped(tiny_loaded(), lambda batch: lambda: 1 / 0, batches(5)))
