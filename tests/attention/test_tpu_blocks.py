"""Counts the blocks that splash's kernels visit, from the grids and tables that they are handed."""

import collections
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

from flaxmodels.attention import attention
from flaxmodels.ops.mask import Tokens, visible
from flaxmodels.ops.tpu import schedule
from tests.support.splash import pretending

LENGTH = 32_768
# JAX's `jit` around splash must not share traces between the real kernels and the recording ones.
RECORDING = jax.make_user_context()

Launch = collections.namedtuple("Launch", "grid sizes fetched computes")


def packed_rows(order, rows=2):
    """Returns ids of log-normal documents with a mean of 1,000 tokens, and padding at the end."""
    rng = np.random.default_rng(0)
    lengths = 1 + rng.lognormal(np.log(1000) - 0.5, 1.0, (rows, 200)).astype(int)
    names = {
        "rising": np.arange(1, 201),
        "shuffled": rng.integers(-(2**30), 2**30, 200),
        "recurring, with holes": rng.integers(0, 12, 200),
    }[order]
    ids = np.stack([np.repeat(names, row)[:LENGTH] for row in lengths])
    ids[-1, -3000:] = 0
    return ids


def launches(ids, window):
    """Runs attention and its gradient with kernels that only record what they are handed."""
    found = {}

    def recording_call(kernel, *, grid_spec, out_shape, name, **_):
        phase = re.search("fwd|dq|dkv", name)[0]
        sizes = [spec.block_shape[1] for spec in grid_spec.in_specs[:2]]

        def record(fetched, computes):
            assert phase not in found, "All rows should share one call."
            fetched, computes = np.array(fetched)[0], np.array(computes)[0] > 0
            found[phase] = Launch(grid_spec.grid, sizes, fetched, computes)

        def call(data_next, block_mask, *_):
            jax.debug.callback(record, data_next, block_mask)
            return jax.tree.map(jnp.zeros_like, out_shape)

        return call

    def loss(ids, x):
        return attention(x, x, x, window=window, segment_ids=ids, backend="tpu").sum()

    pallas = splash_attention_kernel.pl
    with mock.patch.object(pallas, "pallas_call", recording_call), RECORDING(object()):
        jax.jit(jax.grad(loss, 1))(ids, jnp.zeros((*ids.shape, 1, 64), jnp.bfloat16))
        jax.effects_barrier()
    return found


def blocks_with_a_visible_pair(ids, window, sizes):
    """Returns the (query block, key block) pairs, numbered through the rows, token by token."""
    reach = LENGTH if window is None else window[0]
    needed = set()
    for row, row_ids in enumerate(ids):
        for name in set(row_ids.tolist()) - {0}:
            tokens = row * LENGTH + np.flatnonzero(row_ids == name)
            for block in np.unique(tokens // sizes[0]):
                queries = tokens[tokens // sizes[0] == block]
                first, last = (np.searchsorted(queries, tokens + x) for x in (-reach, reach + 1))
                needed |= {(block, key) for key in np.unique(tokens[first < last] // sizes[1])}
    return needed


@pytest.mark.parametrize(
    ("kind", "window", "order"),
    [
        ("TPU v5p", None, "rising"),
        ("TPU v5p", None, "shuffled"),
        ("TPU v5p", None, "recurring, with holes"),
        ("TPU v5p", (128, 128), "shuffled"),
        ("TPU v6 lite", None, "rising"),
    ],
)
@pytest.mark.usefixtures("quick_compile")
def test_work_follows_the_documents(kind, window, order):
    ids = packed_rows(order)
    with pretending(kind):
        found = launches(ids, window)
    assert set(found) == {"fwd", "dq", "dkv"}
    needed_at = functools.cache(functools.partial(blocks_with_a_visible_pair, ids, window))

    for phase, (grid, sizes, fetched, computes) in found.items():
        needed = needed_at(tuple(sizes))
        if phase == "dkv":
            # This kernel holds a block of keys, and steps through the queries.
            fetched, computes = fetched.T, computes.T
            needed = {(key, query) for query, key in needed}
        visited = list(zip(np.nonzero(computes)[0], fetched[computes], strict=True))
        fetches = 1 + np.count_nonzero(np.diff(fetched.ravel()))
        print(f"{phase}: {len(visited)} computed, {fetches} fetched, {len(needed)} needed, {grid}")

        assert np.prod(grid) == computes.size
        assert needed <= set(visited)
        assert len(set(visited)) == len(visited) <= 1.5 * len(needed)
        assert fetches <= 1.5 * len(needed)
        if order == "rising":
            # Short documents take a narrower grid, which spares idle steps too.
            assert computes.size <= len(ids) * LENGTH**2 / np.prod(sizes) / 2


@pytest.mark.parametrize("window", [(0, 0), (1, 128), (129, 127), (None, 0), (256, None)])
@pytest.mark.parametrize("sizes", [(128, 128), (256, 128)])
def test_the_window_reaches_exactly_the_blocks_with_a_visible_pair(window, sizes):
    lengths = 1024, 640
    mask = visible(*(Tokens(positions=np.arange(length)) for length in lengths), window)
    blocks = mask.reshape(-1, sizes[0], lengths[1] // sizes[1], sizes[1]).any((1, 3))
    np.testing.assert_array_equal(schedule.in_window(lengths, sizes, window), blocks)
