"""What is particular to the cuDNN back end: its forms of a mask, and the cards that take each."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from flaxmodels.attention import attention
from flaxmodels.attention.api import checked_spec
from flaxmodels.layers.stack import REMAT_POLICIES
from flaxmodels.ops import cudnn
from flaxmodels.ops.cudnn import Form, fused
from flaxmodels.ops.cudnn.samples import SAMPLES, Sample
from flaxmodels.sharding import make_mesh
from tests.attention.cases import assert_matches, equations, output_and_gradients
from tests.support.cudnn import AMPERE, BLACKWELL, HOPPER, cudnn_kernels
from tests.support.h100 import absent_h100s

pytestmark = pytest.mark.usefixtures("quick_compile")
on_the_stand_in = pytest.mark.skipif(jax.default_backend() != "cpu", reason="names its own card")


def operands(sample):
    rng = np.random.default_rng(0)
    shapes = sample.query, sample.key, sample.key, sample.query
    return [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes]


def call_of(sample):
    query, key = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in sample[:2])
    return query, key, checked_spec(query, key, **sample.options)


def with_and_without_gradients(backend, options, *arrays):
    attend = functools.partial(attention, backend=backend, **options)
    return output_and_gradients(attend, *arrays), [attend(*arrays[:3])]


def check(sample):
    arrays = operands(sample)
    wide = [x.astype(jnp.float32) for x in arrays]
    found, expected = (
        jax.jit(functools.partial(with_and_without_gradients, backend, sample.options))(*inputs)
        for backend, inputs in (("cudnn", arrays), ("reference", wide))
    )
    for actual, wanted in zip(jax.device_get(found), jax.device_get(expected), strict=True):
        assert_matches(actual, wanted, "bfloat16")


def small(ids, window=None, batch=2, key_heads=2, **options):
    """Returns a sample whose rows are given as runs of (segment id, tokens)."""
    ids = np.stack([np.repeat(*zip(*row, strict=True)) for row in ids] * (batch // len(ids)))
    options |= {"segment_ids": ids, "window": window}
    return Sample((*ids.shape, 2, 8), (*ids.shape, key_heads, 8), options)


@contextlib.contextmanager
def short_rows_as_long():
    with mock.patch.multiple(cudnn, LONGEST_DENSE_MASK=64, _TOKENS_PER_SLOT=32):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_equals_the_reference(name):
    with cudnn_kernels():
        if SAMPLES[name].query[-1] > 128 and cudnn.compute_capability()[0] != 9:
            pytest.skip("Hopper alone takes all samples with heads of 256")
        check(SAMPLES[name])


@on_the_stand_in
def test_the_samples_reach_every_form():
    with cudnn_kernels():
        assert {cudnn.choose_form(*call_of(sample)) for sample in SAMPLES.values()} == set(Form)


@pytest.mark.parametrize("window", [(128, 128), (3, 70), (300, 0)])
def test_a_band_in_blocks_equals_the_reference(window):
    rows = [[(1, 250), (0, 9), (2, 300), (1, 42)], [(0, 598), (5, 3)]]
    sample = small(rows, window, key_heads=1)
    with cudnn_kernels(), short_rows_as_long():
        assert cudnn.choose_form(*call_of(sample)) == Form.BLOCKS
        check(sample)


DOCUMENTS = {
    "right_padding": ([[(1, 100), (0, 28)], [(0, 128)]], None),
    "packed": ([[(0, 3), (7, 1), (-2, 60), (0, 4), (3, 50), (1, 10)], [(0, 128)]], None),
    "packed_in_a_causal_window": ([[(1, 5), (2, 100), (0, 23)], [(0, 28), (1, 100)]], (20, 0)),
    "an_id_comes_again": ([[(1, 50), (2, 28), (1, 50)]], None),
    "a_hole": ([[(1, 50), (0, 28), (1, 50)]], (None, 0)),
    "too_many": ([[(1, 20), (2, 20), (3, 20), (4, 20), (5, 48)]], None),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_documents_equal_the_reference_whatever_their_ids(name):
    sample = small(*DOCUMENTS[name])
    with cudnn_kernels(), short_rows_as_long():
        assert cudnn.choose_form(*call_of(sample)) == Form.DOCUMENTS
        check(sample)


@pytest.mark.slow
@on_the_stand_in
@pytest.mark.parametrize(
    ("card", "served"),
    [
        (AMPERE, {"right_padding"}),
        (BLACKWELL, {"right_padding", "packed", "packed_in_a_causal_window"}),
    ],
)
def test_cudnn_itself_serves_the_documents_that_it_can_be_told(card, served):
    def is_served(sample):
        def attend(query, spec):
            return cudnn.attend(query, query, query, spec, otherwise=lambda x, *_: x * jnp.nan)

        return jnp.isfinite(jax.jit(attend)(operands(sample)[0], call_of(sample)[2])).all()

    other_keys = small([[(1, 128)]], key_segment_ids=np.arange(128)[None] < 50)
    with cudnn_kernels(card), short_rows_as_long():
        assert {name for name, case in DOCUMENTS.items() if is_served(small(*case))} == served
        assert not is_served(other_keys)


@on_the_stand_in
@pytest.mark.parametrize(
    ("card", "version", "plain", "with_bias"),
    [
        (AMPERE, 92_900, False, False),
        (HOPPER, 91_200, True, True),
        (BLACKWELL, 92_200, False, False),
        (BLACKWELL, 92_300, True, False),
        ((12, 0), 92_900, False, False),
    ],
)
def test_heads_of_256_go_to_the_cards_that_take_them(card, version, plain, with_bias):
    names = "causal_window_of_wide_heads", "packed_band_of_wide_heads"
    with cudnn_kernels(card, version):
        assert [not cudnn.unsupported(*call_of(SAMPLES[x])) for x in names] == [plain, with_bias]


PACKED_BAND = small([[(1, 30), (2, 60), (0, 10)], [(4, 100)]], (9, 5), batch=4)


@on_the_stand_in
def test_an_older_cudnn_gets_no_bias_within_a_window():
    with cudnn_kernels(version=90_800):
        check(PACKED_BAND)


def test_this_jax_has_the_primitives():
    assert fused.has_primitives()


@pytest.mark.slow
def test_the_public_function_serves_without_the_primitives():
    with cudnn_kernels(), mock.patch.object(fused, "has_primitives", return_value=False):
        check(PACKED_BAND)
        with short_rows_as_long():
            check(small(*DOCUMENTS["packed"]))


def test_it_runs_under_vmap():
    query, key, value, d_output = operands(PACKED_BAND)
    ids = PACKED_BAND.options["segment_ids"]

    def run(backend, ids, *arrays):
        attend = functools.partial(attention, window=(9, 5), segment_ids=ids, backend=backend)
        return output_and_gradients(attend, *arrays)

    halves = [x.reshape(2, 2, *x.shape[1:]) for x in (ids, query, key, value, d_output)]
    with cudnn_kernels():
        found = jax.jit(jax.vmap(functools.partial(run, "cudnn")))(*halves)
    wide = (x.astype(jnp.float32) for x in halves[1:])
    expected = jax.jit(jax.vmap(functools.partial(run, "reference")))(halves[0], *wide)
    assert_matches(jax.device_get(found), expected, "bfloat16")


@on_the_stand_in
@pytest.mark.slow
def test_it_runs_on_each_device_s_share():
    with cudnn_kernels(), jax.set_mesh(make_mesh(replica=2, fsdp=2, tensor=2)):
        check(PACKED_BAND)
        with short_rows_as_long():
            check(small(*DOCUMENTS["packed"], batch=4, key_heads=1))


@pytest.mark.parametrize("name", ["band", "packed_band", "long_packed_band", "long_padded"])
def test_save_attention_spares_the_second_forward_pass(name):
    def forward_passes(remat):
        attend = functools.partial(attention, backend="cudnn", **SAMPLES[name].options)
        layer = jax.checkpoint(lambda x: jnp.sin(attend(x, x, x)), policy=REMAT_POLICIES[remat])
        step = jax.jit(jax.value_and_grad(lambda x: layer(x).sum()))
        program = step.trace(call_of(SAMPLES[name])[0]).jaxpr
        return len(equations(program.jaxpr, "dot_product_attention_fwd_wrapper"))

    with cudnn_kernels():
        assert (forward_passes("save_attention"), forward_passes("full")) == (1, 2)


@pytest.mark.slow
@on_the_stand_in
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_compiles_for_two_h100s(name):
    """XLA leaves cuDNN's own plans until a card is present, so this cannot show that they exist."""
    mesh = make_mesh(devices=absent_h100s(2))
    rows = NamedSharding(mesh, PartitionSpec("fsdp"))
    query, key, _ = call_of(SAMPLES[name])
    run = functools.partial(with_and_without_gradients, "cudnn", SAMPLES[name].options)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = jax.jit(run, in_shardings=rows).lower(query, key, key, query).compile().as_text()
    (backward,) = (line for line in program.splitlines() if 'SoftmaxBackward"' in line)
    # It returns the three gradients and its workspace, and no gradient of the bias.
    assert backward.split(" custom-call(")[0].count("bf16[") == 3
    assert "all-gather" not in program
