"""What is particular to the xla back end: its tiles, the keys that they skip, and its memory."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from flaxmodels import sharding
from flaxmodels.attention import attention, reference, xla
from flaxmodels.attention.api import checked_spec
from flaxmodels.attention.lanes import WorkList
from flaxmodels.attention.tiling import Tiling, choose_tiling, key_ranges
from tests.attention.cases import accelerator_tiling
from tests.support.helpers import assert_close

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
        (Tiling(1, 2, 16, 24, lanes=5), LENGTH, {"segment_ids": PACKED, "soft_cap": 3.0}),
        (Tiling(1, 2, 16, 24, lanes=3), LENGTH, {"segment_ids": PACKED, "window": (5, 3)}),
        (Tiling(1, 2, 16, 16, lanes=7), LENGTH, {"window": (37, 0)}),
        (Tiling(1, 2, 64, 40, lanes=1), LENGTH, {"segment_ids": 0 * PACKED}),
        (Tiling(1, 2, 8, 32, lanes=3), 11, {"window": (20, 0), "key_positions": RING,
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


@pytest.mark.parametrize("tiling", [Tiling(1, 1, 16, 16), Tiling(1, 2, 16, 16, lanes=4)])
def test_dropout_drops_the_same_probabilities_forward_and_backward(tiling):
    query, key, _ = operands(40, 40, batch=1)
    spec = checked_spec(query, key, dropout_rate=0.25, dropout_rng=jax.random.key(1))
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
@pytest.mark.parametrize("window", [(128, 128), (None, 0), None])
def test_without_segments_an_accelerator_takes_large_steps_of_known_number(shape, window):
    x = jax.ShapeDtypeStruct((*shape, 6, 128), jnp.float32)
    spec = checked_spec(x, x, window=window)
    with accelerator_tiling():
        tiling = choose_tiling(x.shape, x.shape, spec)
        program = jax.make_jaxpr(jax.grad(lambda x: xla.attend(x, x, x, spec).sum()))(x)
    lanes = WorkList(tiling, x.shape, x.shape, spec).lanes
    assert 2**24 <= lanes * 6 * tiling.queries * tiling.keys <= 2**25
    assert "scan[" in str(program) and "while[" not in str(program)


@pytest.mark.parametrize("window", [(128, 128), None])
def test_memory_is_linear_in_length_forward_and_backward(window):
    x = jax.ShapeDtypeStruct((1, 32_768, 2, 64), jnp.float32)
    spec = checked_spec(x, x, window=window, segment_ids=np.ones((1, 32_768)))
    gradients = jax.grad(lambda *x: xla.attend(*x, spec).sum(), (0, 1, 2))
    memory = jax.jit(gradients).lower(x, x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * x.size * 4


SMALL_TILES = pytest.mark.parametrize(
    "tiling", [Tiling(1, 1, 32, 48), Tiling(1, 1, 32, 48, lanes=3)], ids=["sweep", "lanes"]
)
FOUR_ROWS = np.concatenate([PACKED, PACKED[:, ::-1]])
ROWS_AND_HEADS = PartitionSpec(("replica", "fsdp"), None, "tensor")


def cpu_mesh(names=sharding.MESH_AXES, kind=AxisType.Auto):
    return jax.make_mesh((2, 2, 2), names, (kind,) * 3, devices=jax.devices("cpu"))


def packed(attend, query, key, value, ids, *tiling):
    """Returns the output and the gradients under segment ids."""
    spec = checked_spec(query, key, segment_ids=ids)
    output, pull_back = jax.vjp(lambda *x: attend(*x, spec, *tiling), query, key, value)
    return output, *pull_back(jnp.cos(query))


def assert_equals_the_reference(found, arrays):
    expected = jax.jit(functools.partial(packed, reference.attend))(*arrays, FOUR_ROWS)
    for actual, wanted in zip(jax.device_get(found), expected, strict=True):
        assert_close(actual.reshape(wanted.shape), wanted)


@pytest.mark.parametrize("platform", [contextlib.nullcontext, accelerator_tiling])
@pytest.mark.parametrize(
    ("names", "kind", "key_heads"),
    [
        (sharding.MESH_AXES, AxisType.Auto, 2),
        (sharding.MESH_AXES, AxisType.Auto, 1),
        (("x", "y", "z"), AxisType.Auto, 2),
        (("x", "y", "z"), AxisType.Explicit, 2),
    ],
    ids=["ours", "one_key_head", "other_names", "explicit"],
)
def test_sharded_rows_and_heads_are_never_gathered(platform, names, kind, key_heads):
    mesh = cpu_mesh(names, kind)
    query, key, value = operands(600, 600, batch=4)
    arrays = query, key[:, :, :key_heads], value[:, :, :key_heads], FOUR_ROWS.repeat(4, axis=1)
    rows, split = PartitionSpec(names[:2]), PartitionSpec(names[:2], None, names[2])
    specs = split, *[split if key_heads > 1 else rows] * 2, rows
    placed = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh), platform():
        program = jax.jit(functools.partial(packed, xla.attend)).lower(*placed).compile()
        found = jax.device_get(program(*placed))
    assert "all-gather" not in program.as_text() and "all-to-all" not in program.as_text()
    expected = jax.jit(functools.partial(packed, reference.attend))(*arrays)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)


@SMALL_TILES
@pytest.mark.parametrize("split", [ROWS_AND_HEADS, PartitionSpec("fsdp")], ids=["whole", "partial"])
def test_it_runs_under_a_caller_s_shard_map(tiling, split):
    arrays, mesh = operands(batch=4), cpu_mesh()
    own = jax.shard_map(
        lambda *x: packed(xla.attend, *x, tiling),
        mesh=mesh,
        in_specs=(split, split, split, PartitionSpec(split[0])),
        out_specs=split,
        axis_names=set(jax.tree.leaves(tuple(split))),
    )
    with jax.set_mesh(mesh):
        found = jax.jit(own)(*arrays, FOUR_ROWS)
    assert_equals_the_reference(found, arrays)


@SMALL_TILES
def test_it_runs_under_vmap(tiling):
    arrays = operands(batch=4)
    halves = [x.reshape(2, 2, *x.shape[1:]) for x in (*arrays, FOUR_ROWS)]
    tiling = tiling._replace(heads=2)
    found = jax.jit(jax.vmap(lambda *x: packed(xla.attend, *x, tiling)))(*halves)
    assert_equals_the_reference(found, arrays)


@pytest.mark.parametrize("platform", [contextlib.nullcontext, accelerator_tiling])
def test_every_device_drops_other_probabilities_and_the_mesh_changes_none(platform):
    query = np.zeros((4, 32, 2, 32), np.float32)
    # One-hot values read the probabilities out of the output.
    value = query + np.eye(32, dtype=np.float32)[:, None]

    def kept(mesh):
        def attend(query, value, rng):
            return attention(query, query, value, dropout_rate=0.5, dropout_rng=rng, backend="xla")

        with jax.set_mesh(mesh), platform():
            return np.asarray(jax.jit(attend)(query, value, jax.random.PRNGKey(0))) > 0

    sharded = kept(cpu_mesh())
    assert len(np.unique(sharded.swapaxes(1, 2).reshape(8, -1), axis=0)) == 8
    np.testing.assert_array_equal(sharded, kept(None))
