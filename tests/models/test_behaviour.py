"""What must hold of the models whatever transformers does: masks, packing, remat, bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxmodels import models, sharding
from flaxmodels.attention import attention
from flaxmodels.errors import UserError
from flaxmodels.layers.stack import REMAT_POLICIES
from tests.support.helpers import FAMILIES, VOCAB_SIZE, assert_close, tiny_batch, tiny_model

pytestmark = pytest.mark.usefixtures("quick_compile")

SLIDING, FULL = "sliding_attention", "full_attention"
SEQUENCE, SPAN = "sequence-classification", "question-answering"
IDS = tiny_batch((24,))["input_ids"]
each_family = pytest.mark.parametrize("family", FAMILIES)


def run(model, params, *arrays, **inputs):
    static = {name: value for name, value in inputs.items() if isinstance(value, int)}
    traced = {name: value for name, value in inputs.items() if name not in static}
    return jax.jit(functools.partial(model.apply, **static))({"params": params}, *arrays, **traced)


def gradients(model, params, **inputs):
    def loss(params):
        output = model.apply({"params": params}, **inputs)
        return output.loss, output

    return jax.jit(jax.grad(loss, has_aux=True))(params)


@each_family
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_query_that_sees_only_padding_gives_no_nan(family, dtype):
    model, params = tiny_model(
        family, dtype=dtype, num_hidden_layers=2, layer_types=[FULL, SLIDING]
    )
    batch = tiny_batch((64, 3, 0))
    found, output = gradients(model, params, **batch, labels=batch["input_ids"])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((found, output)))
    if dtype == "float32":
        assert_close(
            output.logits[1, :3], run(model, params, batch["input_ids"][1:2, :3]).logits[0]
        )


@each_family
def test_token_10_depends_on_exactly_6_to_14(family):
    model, params = tiny_model(family, "none", num_hidden_layers=1, layer_types=[SLIDING])
    altered = np.where(np.eye(25, 24), (IDS + 1) % VOCAB_SIZE, IDS)
    *states, unaltered = np.asarray(run(model, params, altered).last_hidden_state[:, 10])
    moved = np.abs(np.array(states) - unaltered).max(axis=1) > 1e-5
    assert np.flatnonzero(moved).tolist() == list(range(6, 15))


@pytest.mark.parametrize(("family", "expected"), [("ultrabert", [2, 5]), ("modernbert", [0, 3])])
def test_the_right_layers_are_global(family, expected):
    model, params = tiny_model(family, "none", num_hidden_layers=6)
    attentions = run(model, params, IDS, output_attentions=True).attentions
    assert [i for i, weights in enumerate(attentions) if weights[0, :, 0, 5:].any()] == expected


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_fast_path_keeps_the_cap_and_the_masks(backend):
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 48, 1, 16), np.float32)
    real, index = np.arange(48) < 37, np.arange(48)
    scores = 20.0 * query[0, :, 0].astype(float) @ key[0, :, 0].T
    assert scores.max() > 200
    seen = real & (np.abs(index[:, None] - index) <= 8)
    weights = (np.exp(50 * np.tanh(scores / 50)) * seen)[real]
    expected = weights / weights.sum(axis=1, keepdims=True) @ value[0, :, 0]

    options = {"window": (8, 8), "segment_ids": real[None], "scale": 20.0, "backend": backend}
    capped, uncapped = (
        jax.jit(functools.partial(attention, soft_cap=cap, **options))(query, key, value)[0, :37, 0]
        for cap in (50.0, None)
    )
    assert_close(capped, expected)
    assert np.abs(uncapped - expected).max() > 0.1


@each_family
@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_a_text_scores_the_same_padded_on_either_side_or_packed(family, pooling):
    model, params = tiny_model(family, SEQUENCE, classifier_pooling=pooling, num_hidden_layers=2)
    text, other, gap = IDS[0, :9], IDS[0, 9:], np.zeros(15, int)
    ids = np.stack([np.r_[text, gap], np.r_[gap, text], np.r_[other, text]])
    texts = np.stack([np.r_[[1] * 9, gap], np.r_[gap, [1] * 9], np.r_[[4] * 15, [2] * 9]])
    right, left = run(model, params, ids[:2], texts[:2]).logits
    labels = np.array([[1, 0], [1, 0], [-100, 1]])
    packed = run(model, params, ids, segment_ids=texts, num_segments=2, labels=labels)
    for logits in (left, packed.logits[0, 0], packed.logits[1, 0], packed.logits[2, 1]):
        assert_close(logits, right)
    # The two empty slots do not count, whatever their label.
    assert_close(packed.loss, -jax.nn.log_softmax(right)[1])


def test_packed_texts_equal_their_lone_runs_even_where_rope_goes_by_length():
    ropes = {FULL: {"rope_type": "dynamic", "factor": 4.0}}
    model, params = tiny_model("ultrabert", SPAN, rope_parameters=ropes, max_position_embeddings=12)
    first, second = (
        run(model, params, ids, start_positions=np.array([2]), end_positions=np.array([5]))
        for ids in (IDS[:, :7], IDS[:, 7:])
    )
    packed = run(
        model,
        params,
        IDS,
        segment_ids=np.repeat([[1, 2]], [7, 17], axis=1),
        start_positions=np.array([[2, 9, -100]]),
        end_positions=np.array([[5, 12, -100]]),
    )
    assert_close(packed.end_logits, np.concatenate([first.end_logits, second.end_logits], axis=1))
    assert_close(packed.loss, (first.loss + second.loss) / 2)


@each_family
def test_the_head_runs_alone_on_gathered_states(family):
    model, params = tiny_model(family, num_hidden_layers=1)
    hidden = jax.jit(functools.partial(model.apply, method="encode"))({"params": params}, IDS)[0]
    logits = model.apply({"params": params}, hidden[0, np.array([3, 17])], method="predict")
    assert_close(logits, run(model, params, IDS).logits[0, np.array([3, 17])])


def test_a_model_runs_under_vmap_even_where_rows_visit_different_keys():
    model, params = tiny_model("ultrabert", "none", num_hidden_layers=1, layer_types=[FULL])
    batch = tiny_batch((1100, 30))
    rows = {name: values[:, None] for name, values in batch.items()}
    mapped = jax.jit(jax.vmap(lambda row: model.apply({"params": params}, **row)[0]))(rows)
    assert_close(mapped[:, 0], run(model.clone(attention="reference"), params, **batch)[0])


@pytest.mark.slow
@pytest.mark.parametrize("remat", REMAT_POLICIES)
def test_remat_changes_no_gradient_even_with_dropout(remat):
    model, params = tiny_model("modernbert", num_hidden_layers=7, attention_dropout=0.2)
    inputs = {"input_ids": IDS, "labels": IDS, "deterministic": False}
    inputs["rngs"] = {"dropout": jax.random.key(0)}
    found, expected = (gradients(m, params, **inputs)[0] for m in (model.clone(remat=remat), model))
    jax.tree.map(assert_close, found, expected)


def test_each_remat_policy_keeps_less_than_the_next():
    model, params = tiny_model("ultrabert", "none", num_hidden_layers=6)

    def kept(remat):
        def pull_back(params):
            return jax.vjp(lambda p: model.clone(remat=remat).apply({"params": p}, IDS)[0], params)[
                1
            ]

        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(pull_back, params)))

    sizes = [kept(remat) for remat in (*REMAT_POLICIES, None)]
    assert sizes == sorted(set(sizes))


def test_dropout_differs_between_layers_and_keys():
    model, params = tiny_model("ultrabert", "none", attention_dropout=0.5, layer_types=[FULL] * 3)
    apply = jax.jit(functools.partial(model.apply, deterministic=False, output_attentions=True))
    outputs = [apply({"params": params}, IDS, rngs={"dropout": jax.random.key(i)}) for i in (0, 1)]
    masks = [np.asarray(weights) == 0 for output in outputs for weights in output.attentions]
    assert len({mask.tobytes() for mask in masks}) == 6
    assert np.mean(masks) == pytest.approx(0.5, abs=0.02)


@each_family
def test_the_program_does_not_grow_with_depth(family):
    def lines(depth):
        model, params = tiny_model(family, num_hidden_layers=depth)
        return jax.jit(model.apply).lower({"params": params}, IDS).as_text().count("\n")

    assert lines(7) == lines(25)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_a_sharded_model_equals_a_whole_one():
    model, params = tiny_model("ultrabert", num_key_value_heads=2)
    batch = tiny_batch((23, 14, 5, 20))
    expected = run(model, params, **batch).logits
    mesh = sharding.make_mesh(replica=2, fsdp=2, tensor=2)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, sharding.param_shardings(params, mesh))
        assert_close(run(model, params, **batch).logits, expected)


@each_family
def test_fresh_parameters_are_drawn_as_in_transformers(family):
    transformers = pytest.importorskip("transformers")
    import flaxmodels as fm

    model, _ = tiny_model(family, "token-classification", hidden_size=64, num_labels=40)
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(**model.config.to_dict())
    theirs = transformers.AutoModelForTokenClassification.from_config(config)
    expected = fm.load(theirs.state_dict(), config=model.config, head="token-classification").params
    params = jax.device_get(models.init_params(model, jax.random.key(0)))

    def compare(path, ours, theirs):
        name = jax.tree_util.keystr(path)
        assert np.std(ours) == pytest.approx(np.std(np.asarray(theirs)), rel=0.1), name
        assert np.mean(ours) == pytest.approx(np.mean(np.asarray(theirs)), abs=0.01), name

    jax.tree.map_with_path(compare, params, expected)
    first, second = (models.layer_params(params, i)["mlp"]["up_proj"]["kernel"] for i in (1, 2))
    assert (first != second).all()


def test_layers_are_counted_as_in_transformers():
    _, params = tiny_model("modernbert")
    assert models.layer_params(params, 0) is params["model"]["first_layer"]
    last = models.layer_params(params, 2)["mlp_norm"]["scale"]
    np.testing.assert_array_equal(last, params["model"]["layers"]["mlp_norm"]["scale"][1])
    with pytest.raises(IndexError):
        models.layer_params(params, 3)


def test_a_traced_id_or_label_out_of_range_gives_nan_and_no_label_gives_zero():
    model, params = tiny_model("ultrabert", num_hidden_layers=1)
    loss = jax.jit(lambda ids, labels: model.apply({"params": params}, ids, labels=labels).loss)
    for wrong in (-1, VOCAB_SIZE):
        spoiled = np.where(np.arange(24) == 3, wrong, IDS)
        assert jnp.isnan(loss(spoiled, IDS))
        assert jnp.isnan(loss(IDS, spoiled))
    assert loss(IDS, np.full_like(IDS, -100)) == 0


@pytest.mark.parametrize(
    ("head", "inputs", "message"),
    [
        ("none", {}, "either input_ids or inputs_embeds"),
        ("none", {"input_ids": IDS[0]}, r"input_ids must be integers \[batch, time\]"),
        ("none", {"input_ids": IDS * 1.0}, "input_ids must be integers"),
        ("none", {"inputs_embeds": np.ones((1, 4, 31))}, r"\[batch, time, 32\]"),
        ("none", {"input_ids": IDS, "attention_mask": IDS[:, 1:]}, "attention_mask must have"),
        ("masked-lm", {"input_ids": IDS, "labels": IDS[:, 1:]}, "labels must have the shape"),
        ("masked-lm", {"input_ids": IDS, "labels": IDS * 1.0}, "integer class ids"),
        (SPAN, {"input_ids": IDS, "start_positions": IDS[:, 0]}, "both start_positions and"),
    ],
)
def test_bad_input_is_named(head, inputs, message):
    model, params = tiny_model("ultrabert", head, num_hidden_layers=1)
    with pytest.raises(UserError, match=message):
        jax.eval_shape(lambda: model.apply({"params": params}, **inputs))


def test_parameters_of_another_depth_are_refused():
    model, _ = tiny_model("ultrabert")
    _, deeper = tiny_model("ultrabert", num_hidden_layers=6)
    with pytest.raises(UserError, match="model/layers must stack 3 layers"):
        run(model, deeper, IDS)


def test_a_multi_label_target_can_be_ignored():
    model, params = tiny_model("ultrabert", SEQUENCE, num_labels=3)
    output = run(model, params, IDS, labels=np.array([[0.0, 1.0, -100.0]]))
    absent, present, _ = jax.nn.sigmoid(output.logits[0])
    assert_close(output.loss, -(np.log(1 - absent) + np.log(present)) / 2)
