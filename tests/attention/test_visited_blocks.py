"""How many blocks of scores each GPU back end visits on long packed rows.

Each test runs a back end as it is, but for the part that multiplies, which instead reports the
schedule that it was given. `pytest -s` prints the ratios.
"""

import collections
import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxmodels.attention import attention, xla
from flaxmodels.attention.api import checked_spec
from flaxmodels.attention.lanes import Lanes
from flaxmodels.ops.cudnn import fused
from flaxmodels.sharding import make_mesh
from tests.attention.cases import accelerator_tiling
from tests.support.cudnn import AMPERE, BLACKWELL, cudnn_kernels

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="names its own cards"),
]

LENGTH, GRAIN, LIMIT = 32_768, 128, 1.5
BAND, GLOBAL, CAUSAL_WINDOW = (128, 128), (None, None), (4095, 0)


@functools.cache
def packed_rows(rows):
    """Returns the segment ids of documents with log-normal lengths, whose mean is 1,000."""
    lengths = np.random.default_rng(0).lognormal(np.log(1000) - 0.32, 0.8, (rows, 200))
    ids = [np.repeat(np.arange(200) + 1, np.ceil(row).astype(int))[:LENGTH] for row in lengths]
    return np.stack(ids).astype(np.int32)


def blocks_that_matter(ids, window, queries, keys):
    """Counts the blocks of `queries` × `keys` that hold a visible pair, in rows of sorted ids."""
    left, right = (LENGTH if reach is None else reach for reach in window)
    place, count = np.arange(LENGTH), 0
    for row in ids:
        first = np.maximum(np.searchsorted(row, row, "left"), place - left)
        last = np.minimum(np.searchsorted(row, row, "right") - 1, place + right)
        # Each query sees itself, so the keys that a block of queries sees are one run.
        starts = place[::queries]
        first, last = np.minimum.reduceat(first, starts), np.maximum.reduceat(last, starts)
        count += (last // keys - first // keys + 1).sum()
    return count


@pytest.mark.parametrize("window", [BAND, GLOBAL, CAUSAL_WINDOW])
def test_the_blocks_that_matter_are_those_of_the_dense_mask(window):
    (row,), (left, right) = packed_rows(1), (LENGTH if x is None else x for x in window)
    count = 0
    for first in range(0, LENGTH, GRAIN):
        own = np.arange(first, first + GRAIN)[:, None]
        (near,) = np.nonzero(np.isin(row, row[own]))
        seen = (row[own] == row[near]) & (near >= own - left) & (near <= own + right)
        count += len(np.unique(near[seen.any(0)] // GRAIN))
    assert blocks_that_matter([row], window, GRAIN, GRAIN) == count


def assert_few(name, visits, ids, window):
    """`visits` counts blocks by their size. They are also measured in blocks of `GRAIN`."""
    ((size, count),) = visits.items()
    own = count / blocks_that_matter(ids, window, *size)
    fine = count * np.prod(size) / GRAIN**2 / blocks_that_matter(ids, window, GRAIN, GRAIN)
    print(
        f"{name}, {window}, {len(ids)} rows: {own:.2f} in blocks of {size}, {fine:.2f} of {GRAIN}"
    )
    # Blocks that start anywhere can be a little fewer than those of a fixed grid.
    assert own <= LIMIT and 0.8 <= fine <= LIMIT


@contextlib.contextmanager
def counting():
    """Yields the blocks that xla's lanes and cuDNN visit, summed over devices, by their size."""
    reports, visits = [], collections.Counter()

    def report(size, count):
        jax.debug.callback(lambda count: reports.append((size, int(count))), count)

    class CountingLanes(Lanes):
        def forward(self, value):
            # Idle lanes multiply too.
            count = self.work.steps * self.work.lanes
            # Under `shard_map`, XLA fails on a callback whose argument is a constant.
            count += jnp.minimum(self.work.keys.segment_ids[0, 0], 0)
            report((self.tiling.queries, self.tiling.keys), count)
            output = self._untiled(self.query)
            return output, *[output[..., :1].astype(jnp.float32)] * 2

    def counting_cudnn(query, key, value, mask, scale):
        """cuDNN visits each tile within a sequence's lengths that its own window reaches."""
        lengths = mask.lengths or [jnp.full(len(x), x.shape[1]) for x in (query, key)]
        rows, columns = (x.reshape(-1, 1) for x in lengths)
        first = jnp.arange(0, query.shape[1], GRAIN)
        start = 0 if mask.left is None else jnp.maximum(first - mask.left, 0)
        stop = jnp.minimum(first + GRAIN, columns) if mask.is_causal else columns
        report((GRAIN, GRAIN), jnp.sum((-(-stop // GRAIN) - start // GRAIN) * (first < rows)))
        return query

    with (
        accelerator_tiling(),
        mock.patch.object(xla, "Lanes", CountingLanes),
        mock.patch.object(fused, "attend", counting_cudnn),
    ):
        yield visits
        jax.effects_barrier()
    for size, count in reports:
        visits[size] += count


def visited(backend, ids, window, with_gradients=False):
    def run(ids):
        x = jnp.zeros((*ids.shape, 6, 8), jnp.bfloat16)
        attend = functools.partial(attention, window=window, segment_ids=ids, backend=backend)
        jax.vjp(attend, x, x, x) if with_gradients else attend(x, x, x)

    with counting() as visits:
        jax.jit(run)(ids)
    return visits


@pytest.mark.parametrize("window", [BAND, GLOBAL, CAUSAL_WINDOW])
@pytest.mark.parametrize(("rows", "devices"), [(1, 1), (8, 1), (128, 1), (8, 8), (128, 8)])
def test_xla(rows, devices, window):
    ids = packed_rows(rows)
    with jax.set_mesh(make_mesh(devices=jax.devices()[:devices])):
        assert_few(f"xla on {devices}", visited("xla", ids, window), ids, window)


@pytest.mark.parametrize("window", [BAND, GLOBAL, CAUSAL_WINDOW])
@pytest.mark.parametrize(
    ("card", "with_gradients"), [(AMPERE, False), (BLACKWELL, False), (BLACKWELL, True)]
)
def test_cudnn(card, with_gradients, window):
    ids = packed_rows(8)
    with cudnn_kernels(card):
        visits = visited("cudnn", ids, window, with_gradients)
    is_packed = card == BLACKWELL and not with_gradients
    assert ((GRAIN, GRAIN) in visits) == (window == BAND or is_packed)
    assert_few(f"cudnn on {card}, gradients {with_gradients}", visits, ids, window)


@pytest.mark.parametrize("window", [BAND, GLOBAL, CAUSAL_WINDOW])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_hopper(head_dim, window):
    from flaxmodels.ops.hopper.attention import launch
    from flaxmodels.ops.hopper.pipeline import STRIP

    ids, schedules = packed_rows(2), {}

    def sweep(body, rows, columns, spans, outputs, *, tiling, name):
        # Inside `jit` the spans are known only as it runs.
        jax.debug.callback(lambda x: schedules.update({name: (np.asarray(x), tiling)}), spans)
        return {name: jnp.zeros(x.shape, x.dtype) for name, x in outputs.items()}

    def run(ids):
        x = jnp.zeros((*ids.shape, 1, head_dim), jnp.bfloat16)
        spec = checked_spec(x, x, window=window, segment_ids=ids)
        jax.vjp(lambda x: launch.attend(x, x, x, spec), x)[1](x)

    try:
        with mock.patch.object(launch, "sweep", sweep):
            jax.jit(run)(ids)
            jax.effects_barrier()
    finally:
        # The launchers' own `jit` would keep the mock.
        jax.clear_caches()

    assert len(schedules) == 3
    for name, (spans, tiling) in schedules.items():
        seen = window[::-1] if "key" in name else window
        start, stop = spans[..., 0], spans[..., 1]
        computed = np.maximum(stop - start, 0).sum()
        assert_few(f"{name} computes", {(STRIP, tiling.block): computed}, ids, seen)
        # A tile loads the blocks of all its strips, and a row's last tile moves back to fit.
        strips = spans.shape[1]
        firsts = np.minimum(np.arange(0, strips, tiling.strips), strips - tiling.strips)
        tiles = firsts[:, None] + np.arange(tiling.strips)
        loaded = np.maximum(stop[:, tiles].max(-1) - start[:, tiles].min(-1), 0).sum()
        assert_few(f"{name} loads", {(STRIP * tiling.strips, tiling.block): loaded}, ids, seen)
