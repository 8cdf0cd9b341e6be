"""Every back end against the reference, in outputs and gradients.

Kernels run on their own hardware where it is present, and in Pallas's interpreters elsewhere.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from flaxmodels.attention import attention, backends
from flaxmodels.attention.api import checked_spec
from flaxmodels.ops import cudnn, tpu
from tests.hopper import hopper_kernels

PLATFORM = jax.default_backend()
# Each token's largest error, relative to the largest value in the reference.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}
CONTESTANTS = [
    pytest.param("xla", "float32"),
    pytest.param("xla", "bfloat16"),
    pytest.param("tpu", "float32"),
    pytest.param("hopper", "bfloat16"),
    pytest.param("hopper", "float16", marks=pytest.mark.gpu),
    pytest.param("cudnn", "bfloat16"),
]


@dataclasses.dataclass(frozen=True)
class Case:
    length: int
    window: tuple | None = None
    rows: tuple | None = None  # Per row, (segment id, tokens) runs; the rest of it is padding.
    heads: tuple = (1, 1)
    head_dim: int = 64
    key_length: int | None = None
    soft_cap: float | None = None
    scale: float | None = None

    def options(self):
        options = {"window": self.window, "soft_cap": self.soft_cap, "scale": self.scale}
        if self.rows is not None:
            ids = [
                [i for i, size in (*row, (0, self.length)) for _ in range(size)]
                for row in self.rows
            ]
            options["segment_ids"] = np.array([row[: self.length] for row in ids])
        return options

    def operands(self, dtype):
        """Query, key, value and the output's gradient."""
        rng = np.random.default_rng(self.length)
        batch = len(self.rows) if self.rows else 1
        query = (batch, self.length, self.heads[0], self.head_dim)
        key = (batch, self.key_length or self.length, self.heads[1], self.head_dim)
        return [jnp.asarray(rng.normal(size=shape), dtype) for shape in (query, key, key, query)]


CASES = {
    "global": Case(256, head_dim=128),
    "band": Case(512, (128, 128), head_dim=128),
    "band_one_short_of_a_block": Case(384, (63, 127)),
    "band_one_past_a_block": Case(384, (129, 65)),
    "only_itself": Case(130, (0, 0)),
    "causal": Case(257, (None, 0)),
    "causal_window": Case(383, (99, 0)),
    "only_ahead": Case(200, (0, None)),
    "one_token": Case(1),
    "more_keys_than_queries": Case(70, key_length=300),
    "more_queries_than_keys": Case(400, (20, 20), key_length=100),
    "right_padding_and_an_empty_row": Case(200, (8, 8), (((1, 200),), ((1, 3),), ())),
    "left_padding": Case(300, None, (((0, 170), (1, 130)),)),
    "holes": Case(400, None, (((1, 130), (0, 140), (1, 100)),)),
    "packed": Case(512, None, (((1, 5), (2, 7), (3, 244), (4, 256)),), head_dim=128),
    "packed_band": Case(512, (128, 128), (((1, 129), (2, 300), (3, 60)),), head_dim=128),
    "segments_out_of_order": Case(512, None, (((7, 128), (-1, 128), (7, 128), (2, 100)),)),
    "grouped_queries": Case(200, (40, 40), (((1, 90), (2, 110)),), heads=(6, 2)),
    # Scores have a deviation of 64, so they reach about 200.
    "large_scores_under_the_cap": Case(150, (8, 8), (((1, 137),),), soft_cap=50.0, scale=8.0),
    "gemma": Case(260, (127, 0), heads=(2, 1), head_dim=256, soft_cap=5.0, scale=0.2),
}
# More tiles than a GPU has multiprocessors, and many times around its buffers.
LONG_CASES = {
    "band": Case(4096, (128, 128), heads=(12, 12), head_dim=128),
    "global": Case(4096, heads=(6, 6), head_dim=128),
    "packed_band": Case(4000, (64, 64), (((1, 900), (2, 3000)), ((1, 77),)), heads=(12, 12)),
    "packed": Case(2048, None, (tuple((i, 9 * i) for i in range(1, 21)),) * 3, (6, 6), 128),
    "gemma": Case(4096, (1023, 0), heads=(8, 4), head_dim=256, soft_cap=50.0),
    "gemma_27b": Case(3000, (None, 0), (((0, 500), (1, 2500)),), (8, 4), 128, soft_cap=50.0),
}

near_blocks = st.builds(int.__add__, st.sampled_from([64, 128, 256]), st.integers(-2, 2))
sizes = near_blocks | st.integers(1, 300)
reaches = sizes | st.none() | st.just(0)
runs = st.lists(st.tuples(st.integers(0, 3), sizes), max_size=5).map(tuple)
cases = st.builds(
    Case,
    length=sizes,
    window=st.tuples(reaches, reaches),
    rows=st.lists(runs, min_size=1, max_size=2).map(tuple) | st.none(),
    heads=st.sampled_from([(1, 1), (2, 2), (2, 1), (3, 1)]),
    head_dim=st.sampled_from([64, 128]),
    soft_cap=st.sampled_from([None, None, 2.0]),
)


@contextlib.contextmanager
def running(backend, query, key, options):
    """Yields the back end as a function of (query, key, value), or None if it refuses the call."""
    spec = checked_spec(query, key, **options)
    if backend == "tpu" and PLATFORM == "gpu":
        pytest.skip("splash attention is interpreted on the CPU")
    elif backend == "tpu" and PLATFORM == "cpu":
        yield functools.partial(tpu.attend, spec=spec, interpret=True)
    elif backend == "hopper":
        with hopper_kernels():
            yield functools.partial(attention, backend=backend, **options)
    elif backend == "cudnn" and PLATFORM == "cpu":
        # JAX's plain version of the same call shows that our shifts and biases mean the right mask.
        fused = jax.nn.dot_product_attention

        def plain(*operands, **mask):
            wide = (x.astype(jnp.float32) for x in operands)
            return fused(*wide, **mask | {"implementation": "xla"}).astype(query.dtype)

        with mock.patch.object(jax.nn, "dot_product_attention", plain):
            yield None if spec.soft_cap else functools.partial(cudnn.attend, spec=spec)
    elif backend in backends.KERNELS and backends.refusal(backend, query, key, spec):
        yield None
    else:
        yield functools.partial(attention, backend=backend, **options)


def output_and_gradients(attend, query, key, value, d_output):
    output, pull_back = jax.vjp(attend, query, key, value)
    return output, *pull_back(d_output)


@functools.partial(jax.jit, static_argnums=0)
def by_reference(case, *operands):
    reference = functools.partial(attention, backend="reference", **case.options())
    return output_and_gradients(reference, *operands)


def check(backend, dtype, case):
    """Holds the back end to the reference, and returns whether it took the call."""
    operands, options = case.operands(dtype), case.options()
    with running(backend, *operands[:2], options) as attend:
        if attend is None:
            return False
        found = jax.device_get(jax.jit(functools.partial(output_and_gradients, attend))(*operands))
    expected = by_reference(case, *(x.astype(jnp.float32) for x in operands))
    for name, actual, wanted in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
        assert actual.dtype == dtype
        # A query with one key has no gradient at all, so the inputs' scale of 1 is the least.
        limit = TOLERANCES[dtype] * max(1.0, float(np.abs(wanted).max()))
        np.testing.assert_allclose(actual.astype(np.float32), wanted, 0, limit, False, name)
    return True


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "dtype"), CONTESTANTS)
def test_edge_case(backend, dtype, name):
    if not check(backend, dtype, CASES[name]):
        pytest.skip(f"{backend} refuses this call")


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONG_CASES)
@pytest.mark.parametrize("backend", ["xla", "hopper", "cudnn"])
def test_long_case(backend, name):
    if not check(backend, "bfloat16", LONG_CASES[name]):
        pytest.skip(f"{backend} refuses this call")


@pytest.mark.parametrize(("backend", "dtype"), CONTESTANTS)
@settings(max_examples=6, derandomize=True, deadline=None, phases=[Phase.generate])
@given(case=cases)
def test_any_case(backend, dtype, case):
    check(backend, dtype, case)
