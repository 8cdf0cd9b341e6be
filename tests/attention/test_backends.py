"""Every back end against the reference, in outputs and gradients.

Kernels run on their own hardware where it is present, and in Pallas's interpreters elsewhere;
cuDNN has a stand-in. A back end must refuse just the calls that `expected_refusal` lists.
"""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from flaxmodels.attention import attention, backends
from flaxmodels.attention.api import checked_spec
from flaxmodels.errors import UserError
from flaxmodels.ops import cudnn
from tests.attention.cases import accelerator_tiling, assert_matches, output_and_gradients
from tests.support.cudnn import cudnn_kernels
from tests.support.hopper import hopper_kernels
from tests.support.splash import splash_kernels

PLATFORM = jax.default_backend()
CONTESTANTS = [
    pytest.param("xla", "float32"),
    pytest.param("xla", "bfloat16"),
    pytest.param("xla_in_lanes", "float32"),
    # The wheel check runs these on a jax whose interpreter also finds splash's races.
    pytest.param("tpu", "bfloat16", marks=[pytest.mark.slow] * (jax.__version_info__ < (0, 12))),
    pytest.param("hopper", "bfloat16"),
    pytest.param("hopper", "float16", marks=pytest.mark.gpu),
    pytest.param("cudnn", "bfloat16"),
    pytest.param("cudnn", "float16", marks=pytest.mark.gpu),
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
    "wide_heads": Case(136, (30, 30), (((1, 70), (2, 60)),), head_dim=256),
    "gemma": Case(260, (127, 0), heads=(2, 1), head_dim=256, soft_cap=5.0, scale=0.2),
}
# More tiles than a GPU has multiprocessors, and many times around its buffers.
LONG_CASES = {
    "band": Case(4096, (128, 128), heads=(12, 12), head_dim=128),
    "global": Case(4096, heads=(6, 6), head_dim=128),
    "packed_band": Case(4000, (64, 64), (((1, 900), (2, 3000)), ((1, 77),)), heads=(12, 12)),
    "packed": Case(2048, None, (tuple((i, 9 * i) for i in range(1, 21)),) * 3, (6, 6), 128),
    "long_packed": Case(4096, None, (((1, 900), (2, 3000)), ((1, 77),)), (6, 6), 128),
    "long_padded": Case(4096, (None, 0), (((1, 4000),), ((1, 77),)), (6, 2), 128),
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


# For each contestant, the back end to ask for and what makes it run on this machine.
SETUPS = {
    "xla": ("xla", contextlib.nullcontext),
    "xla_in_lanes": ("xla", accelerator_tiling),
    "tpu": ("tpu", splash_kernels),
    "hopper": ("hopper", hopper_kernels),
    "cudnn": ("cudnn", cudnn_kernels),
}


def expected_refusal(backend, case):
    """Returns words from the reason for which `backend` must refuse `case`, or None."""
    if backend != "cudnn":
        return None
    if case.soft_cap is not None:
        return "soft-cap"
    # Heads of 256 take a bias on Hopper alone, and the one such case without a cap needs a bias.
    if case.head_dim > 128 and cudnn.compute_capability()[0] != 9:
        return "head size"
    return None


@functools.partial(jax.jit, static_argnums=0)
def by_reference(case, *operands):
    reference = functools.partial(attention, backend="reference", **case.options())
    return output_and_gradients(reference, *operands)


def check(contestant, dtype, case):
    """Holds a back end to the reference, or to its refusal if one is expected."""
    (backend, setup), operands, options = SETUPS[contestant], case.operands(dtype), case.options()
    attend = functools.partial(attention, backend=backend, **options)
    call = *operands[:2], checked_spec(*operands[:2], **options)
    with setup():
        if words := expected_refusal(backend, case):
            with pytest.raises(UserError, match=f"cannot serve this call: .*{words}"):
                attend(*operands[:3])
            return
        # Asked for "tpu", `choose` falls back to xla in silence.
        assert backends.choose(backend, *call) == backend, backends.refusal(backend, *call)
        found = jax.device_get(jax.jit(functools.partial(output_and_gradients, attend))(*operands))
    assert_matches(found, by_reference(case, *(x.astype(jnp.float32) for x in operands)), dtype)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "dtype"), CONTESTANTS)
def test_edge_case(backend, dtype, name):
    check(backend, dtype, CASES[name])


@pytest.mark.parametrize("name", LONG_CASES)
@pytest.mark.parametrize(
    "backend",
    [
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("xla", "hopper", "cudnn")),
        pytest.param("tpu", marks=pytest.mark.skipif(PLATFORM != "tpu", reason="needs a TPU")),
    ],
)
def test_long_case(backend, name):
    check(backend, "bfloat16", LONG_CASES[name])


# These take half a minute, and the edge cases cover both.
_SLOW = [("xla_in_lanes", "float32"), ("tpu", "bfloat16")]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param(*x.values, marks=pytest.mark.slow) if x.values in _SLOW else x
        for x in CONTESTANTS
    ],
)
@settings(max_examples=6, derandomize=True, deadline=None, phases=[Phase.generate])
@given(case=cases)
def test_any_case(backend, dtype, case):
    check(backend, dtype, case)
