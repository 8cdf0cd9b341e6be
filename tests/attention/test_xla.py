"""What is particular to the xla back end: its tiles, the keys that they skip, and its memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec

from flaxmodels import sharding
from flaxmodels.attention import reference, xla
from flaxmodels.attention.api import checked_spec
from flaxmodels.attention.tiling import Tiling, choose_tiling, key_ranges
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")

LENGTH = 150
PACKED = np.stack([np.repeat([0, 1, 2, 0, 3], [9, 70, 5, 20, 46]), np.repeat([7, 0], [3, 147])])
RING = np.roll(np.arange(LENGTH), 40)[None]


def operands(length=LENGTH, key_length=LENGTH, batch=2):
    rng = np.random.default_rng(0)
    shapes = [(batch, length, 4, 8), (batch, key_length, 2, 8), (batch, key_length, 2, 8)]
    return [2 * rng.standard_normal(shape, dtype=np.float32) for shape in shapes]


def output_and_gradients(attend, arrays):
    def run(*arrays):
        output, pull_back = jax.vjp(attend, *arrays)
        return output, *pull_back(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

    return jax.jit(run)(*arrays)


@pytest.mark.parametrize(
    ("tiling", "length", "options"),
    [
        (Tiling(1, 1, 16, 24), LENGTH, {"segment_ids": PACKED, "soft_cap": 3.0}),
        (Tiling(2, 1, 16, 24), LENGTH, {"segment_ids": PACKED, "window": (5, 3)}),
        (Tiling(1, 2, 16, 16), LENGTH, {"window": (37, 0)}),
        (Tiling(2, 2, 64, 40), LENGTH, {"window": (None, 0)}),
        (Tiling(1, 2, 8, 32), 11, {"window": (20, 0), "key_positions": RING,
                                   "positions": np.arange(100, 111)[None]}),
    ],
)  # fmt: skip
def test_small_tiles_equal_the_reference(tiling, length, options):
    arrays = operands(length)
    spec = checked_spec(*arrays[:2], **options)
    ours = output_and_gradients(lambda *x: xla.attend(*x, spec, tiling), arrays)
    expected = output_and_gradients(lambda *x: reference.attend(*x, spec), arrays)
    for actual, wanted in zip(ours, expected, strict=True):
        assert_close(actual, wanted)


def test_dropout_drops_the_same_probabilities_forward_and_backward():
    query, key, _ = operands(40, 40, batch=1)
    spec = checked_spec(query, key, dropout_rate=0.25, dropout_rng=jax.random.key(1))
    tiling = Tiling(1, 1, 16, 16)
    # One-hot values, 8 keys at a time, read the dropped probabilities out of the output.
    one_hot = np.eye(40, dtype=np.float32).reshape(40, 5, 8).swapaxes(0, 1)[:, None, :, None]
    read = jax.jit(lambda value: xla.attend(query, key, value, spec, tiling))
    dropped = np.concatenate([read(np.repeat(part, 2, axis=2)) for part in one_hot], axis=-1)
    kept = dropped.swapaxes(1, 2) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert (kept[0, 0, :16, :16] != kept[0, 0, :16, 16:32]).any()
    assert (kept[0, 0, :16, :16] != kept[0, 0, 16:32, :16]).any()

    def dense(query, key, value):
        weights = reference.weights(query, key, checked_spec(query, key)) * kept / 0.75
        return jnp.einsum("bnts,bsnh->btnh", weights, value.repeat(2, axis=2), precision="highest")

    arrays = operands(40, 40, batch=1)
    ours = output_and_gradients(lambda *x: xla.attend(*x, spec, tiling), arrays)
    for actual, wanted in zip(ours, output_and_gradients(dense, arrays), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("options", "keys_per_query"),
    [
        ({"window": (128, 128)}, 384),
        ({"segment_ids": np.arange(8192)[None] // 100 + 1}, 512),
        ({"segment_ids": np.arange(8192)[None] < 1024}, 128),
        ({"window": (None, 0)}, 4224),
    ],
)
def test_tiles_visit_few_keys_beside_those_that_they_see(options, keys_per_query):
    x = jax.ShapeDtypeStruct((1, 8192, 6, 128), jnp.float32)
    spec = checked_spec(x, x, **options)
    tokens = spec.queries.filled(1, 8192)
    tiling = Tiling(1, 6, 128 if options.get("window") == (128, 128) else 256, 512)
    start, stop = key_ranges(tokens, tokens, spec, tiling)
    assert np.maximum(stop - start, 0).mean() <= keys_per_query


@pytest.mark.parametrize("shape", [(64, 512), (16, 2048), (1, 32_768)])
@pytest.mark.parametrize("window", [(128, 128), None])
def test_an_accelerator_gets_few_tiles_of_all_rows_and_heads(shape, window):
    x = jax.ShapeDtypeStruct((*shape, 6, 128), jnp.float32)
    card = AbstractMesh((1,), ("fsdp",), abstract_device=AbstractDevice("NVIDIA H100", 132, "gpu"))
    with jax.sharding.use_abstract_mesh(card):
        tiling = choose_tiling(x.shape, x.shape, checked_spec(x, x, window=window))
    assert (tiling.rows, tiling.heads) == (shape[0], 6)
    assert shape[1] / tiling.queries <= 64
    assert np.prod(tiling) <= 2**26


@pytest.mark.parametrize("window", [(128, 128), None])
def test_memory_is_linear_in_length_forward_and_backward(window):
    x = jax.ShapeDtypeStruct((1, 32_768, 2, 64), jnp.float32)
    spec = checked_spec(x, x, window=window, segment_ids=np.ones((1, 32_768)))
    gradients = jax.grad(lambda *x: xla.attend(*x, spec).sum(), (0, 1, 2))
    memory = jax.jit(gradients).lower(x, x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * x.size * 4


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_sharded_rows_and_heads_are_never_gathered():
    mesh = sharding.make_mesh(replica=2, fsdp=2, tensor=2)
    split = NamedSharding(mesh, PartitionSpec(("replica", "fsdp"), None, "tensor"))
    x = jax.ShapeDtypeStruct((4, 2048, 2, 8), jnp.float32, sharding=split)
    ids = jax.ShapeDtypeStruct((4, 2048), jnp.int32, sharding=split.update(spec=split.spec[:1]))

    def total(query, key, value, ids):
        spec = checked_spec(query, key, segment_ids=ids)
        assert choose_tiling(query.shape, key.shape, spec).queries < 2048
        return xla.attend(query, key, value, spec).sum()

    with jax.set_mesh(mesh):
        program = jax.jit(jax.grad(total, (0, 1, 2))).lower(x, x, x, ids).compile().as_text()
    assert "all-gather" not in program
    assert "all-to-all" not in program
