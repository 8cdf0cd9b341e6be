"""Every class against eager transformers, in outputs, loss and gradients, on random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flaxmodels as fm
from tests.support.helpers import (
    FAMILIES,
    VOCAB_SIZE,
    assert_close,
    tiny_batch,
    tiny_settings,
    to_numpy,
    torch_model,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("quick_compile")

SLIDING, FULL = "sliding_attention", "full_attention"
SEQUENCE, TOKEN, SPAN = "sequence-classification", "token-classification", "question-answering"
BATCH = tiny_batch()
REAL = BATCH["attention_mask"] == 1


def pair(family, head, **overrides):
    """A transformers model and ours, each of which has read the same config.json."""
    settings = tiny_settings(family, **overrides)
    theirs = torch_model(settings, head)
    return theirs, fm.load(theirs.state_dict(), config=settings, head=head)


def run_torch(theirs, **inputs):
    arrays = {name: torch.tensor(x) for name, x in inputs.items() if isinstance(x, np.ndarray)}
    return theirs(**inputs | arrays)


def targets(head, config):
    rng = np.random.default_rng(1)
    if head == SPAN:
        return {"start_positions": np.array([3, 99]), "end_positions": np.array([-1, 9])}
    if head == SEQUENCE and config.problem_type is None and config.num_labels > 1:
        return {"labels": np.array([1, 0])}
    if head == SEQUENCE:
        # Targets among the predictions would leave gradients that are small differences.
        far = 0 if config.problem_type == "multi_label_classification" else 4
        return {"labels": rng.random((2, config.num_labels), dtype=np.float32) + far}
    labels = rng.integers(0, config.num_labels if head == TOKEN else VOCAB_SIZE, REAL.shape)
    return {"labels": np.where(REAL & (rng.random(REAL.shape) < 0.6), labels, -100)}


def assert_same_gradients(gradients, theirs, ours):
    """Each parameter at its own scale, but for those whose gradient is zero except for rounding."""
    tensors = {name: x.grad for name, x in theirs.state_dict(keep_vars=True).items()}
    expected = fm.load(tensors, config=ours.config, head=ours.head).params
    noise = 1e-5 * max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected))

    def compare(path, actual, wanted):
        if np.abs(wanted).max() < noise:
            assert np.abs(actual - wanted).max() < noise
        else:
            assert_close(actual, wanted, name=jax.tree_util.keystr(path))

    jax.tree.map_with_path(compare, gradients, expected)


def check(family, head, *, training=False, **overrides):
    theirs, ours = pair(family, head, **overrides)
    # Only on rows without padding is transformers' span loss the right one.
    inputs = {"input_ids": BATCH["input_ids"]} if head == SPAN else dict(BATCH)
    real = np.ones_like(REAL) if head == SPAN else REAL
    inputs |= {} if head == "none" else targets(head, ours.config)
    probe = (
        np.random.default_rng(2).standard_normal((*REAL.shape, 32), np.float32) * real[..., None]
    )

    expected = run_torch(theirs.train(training), **inputs)
    (expected[0] * torch.tensor(probe if head == "none" else 1.0)).sum().backward()

    def loss(params):
        rngs = {"dropout": jax.random.key(0)}
        output = ours.model.apply(
            {"params": params}, **inputs, deterministic=not training, rngs=rngs
        )
        return (output[0] * probe).sum() if head == "none" else output.loss, output

    gradients, output = jax.jit(jax.grad(loss, has_aux=True))(ours.params)
    for name, wanted in expected.items():
        where = real if wanted.shape[:2] == real.shape else ...
        assert_close(to_numpy(output[name])[where], to_numpy(wanted)[where], name=name)
    assert_same_gradients(gradients, theirs, ours)


# Each class runs once, and between them they vary every field that changes the computation.
CASES = [
    ("ultrabert", "none", {"num_hidden_layers": 8, "rms_norm_eps": 0.1, "pad_token_id": None}),
    pytest.param("ultrabert", "masked-lm", {}, marks=pytest.mark.optimized),
    (
        "ultrabert",
        "masked-lm",
        {"tie_word_embeddings": True, "num_key_value_heads": 2, "head_dim": 12},
    ),
    ("ultrabert", SEQUENCE, {"num_labels": 3, "attention_bias": True, "hidden_act": "gelu"}),
    ("ultrabert", SEQUENCE, {"num_labels": 1, "classifier_pooling": "mean", "mlp_bias": True}),
    ("ultrabert", SEQUENCE, {"problem_type": "multi_label_classification", "sliding_window": 1}),
    ("ultrabert", TOKEN, {"num_labels": 5, "layer_types": [FULL, SLIDING, SLIDING]}),
    ("ultrabert", SPAN, {"attention_windows": [None, 6, None], "rope_theta": [900.0, 50.0, 900.0]}),
    ("modernbert", "none", {"num_hidden_layers": 7, "norm_eps": 0.1, "norm_bias": True}),
    pytest.param("modernbert", "masked-lm", {}, marks=pytest.mark.optimized),
    (
        "modernbert",
        "masked-lm",
        {"tie_word_embeddings": False, "decoder_bias": False, "num_hidden_layers": 1},
    ),
    (
        "modernbert",
        SEQUENCE,
        {"classifier_pooling": "mean", "classifier_bias": True, "mlp_bias": True},
    ),
    ("modernbert", SEQUENCE, {"problem_type": "regression", "classifier_activation": "silu"}),
    (
        "modernbert",
        TOKEN,
        {"attention_bias": True, "hidden_activation": "silu", "local_attention": 5},
    ),
    ("modernbert", SPAN, {"global_attn_every_n_layers": 2}),
]


@pytest.mark.parametrize(
    ("family", "head", "overrides"), CASES, ids=lambda x: "-".join(x) if isinstance(x, dict) else x
)
def test_outputs_loss_and_gradients(family, head, overrides):
    check(family, head, **overrides)


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("ultrabert", SEQUENCE),
        ("modernbert", SPAN),
        pytest.param("ultrabert", SPAN, marks=pytest.mark.slow),
        pytest.param("modernbert", "masked-lm", marks=pytest.mark.slow),
    ],
)
def test_each_dropout_has_transformers_place_and_rate(family, head, monkeypatch):
    """With nothing dropped on either side, each dropout still shows as a gain of 1 / (1 - rate)."""

    def gain(x, p, training, inplace=False):
        return x / (1 - p) if training else x

    monkeypatch.setattr(torch.nn.functional, "dropout", gain)
    monkeypatch.setattr(jax.random, "bernoulli", lambda key, p, shape: jnp.ones(shape, bool))
    rates = {"attention_dropout": 0.1, "classifier_dropout": 0.2}
    if family == "modernbert":
        rates |= {"embedding_dropout": 0.3, "mlp_dropout": 0.4}
    check(family, head, training=True, **rates)


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_and_positions_in_and_hidden_states_and_attentions_out(family):
    theirs, ours = pair(family, "none", num_hidden_layers=7)
    rng = np.random.default_rng(0)
    # Left padding and a hole.
    real = np.stack([np.arange(23) >= 6, np.arange(23) != 11])
    inputs = {
        "inputs_embeds": rng.standard_normal((2, 23, 32), np.float32),
        "attention_mask": real.astype(int),
        "position_ids": rng.integers(0, 500, (2, 23)),
        "output_hidden_states": True,
        "output_attentions": True,
    }
    expected, output = run_torch(theirs, **inputs), ours(**inputs)
    for actual, wanted in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert_close(to_numpy(actual)[real], to_numpy(wanted)[real])
    for actual, wanted in zip(output.attentions, expected.attentions, strict=True):
        assert_close(to_numpy(actual).swapaxes(1, 2)[real], to_numpy(wanted).swapaxes(1, 2)[real])


def assert_same_states(theirs, ours):
    output, expected = ours(**BATCH), run_torch(theirs, **BATCH)
    assert_close(to_numpy(output[0])[REAL], to_numpy(expected[0])[REAL])


ROPE_BY_TYPE = {"rope_parameters": {SLIDING: {"rope_theta": 500.0}, FULL: {"rope_theta": 9000.0}}}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("modernbert", {"local_rope_theta": 500.0, "global_rope_theta": 9000.0}),
        ("modernbert", {**ROPE_BY_TYPE, "layer_types": [FULL, SLIDING, SLIDING]}),
        ("ultrabert", {"rope_theta": [500.0, 500.0, 9000.0], "attention_windows": [4, 4, None]}),
        ("ultrabert", {**ROPE_BY_TYPE, "layer_types": [SLIDING, SLIDING, FULL]}),
    ],
)
def test_both_config_layouts_are_understood(family, layout):
    theirs, ours = pair(family, "none", **layout)
    assert [ours.config.rope_parameters[kind]["rope_theta"] for kind in (SLIDING, FULL)] == [
        500,
        9000,
    ]
    assert_same_states(theirs, ours)


@pytest.mark.parametrize(
    ("family", "sliding", "full"),
    [
        ("ultrabert", {"rope_type": "linear", "factor": 3.0}, {"rope_type": "yarn", "factor": 4.0}),
        (
            "modernbert",
            {"rope_type": "dynamic", "factor": 2.0},
            {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.5, 2, 3, 4]},
        ),
    ],
)
def test_rope_scaling_reaches_the_layers_of_its_type(family, sliding, full):
    """tests/layers/test_rope.py holds the tables of every kind to transformers'."""
    ropes = {SLIDING: sliding, FULL: {**full, "original_max_position_embeddings": 8}}
    limit = 16 if family == "modernbert" else 32
    assert_same_states(*pair(family, "none", rope_parameters=ropes, max_position_embeddings=limit))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_span_loss_of_a_padded_row_is_transformers_unpadded_one(family):
    theirs, ours = pair(family, SPAN)
    ids, mask = BATCH["input_ids"][1:], BATCH["attention_mask"][1:]
    spans = {"start_positions": np.array([2]), "end_positions": np.array([7])}
    assert_close(
        ours(ids, mask, **spans).loss, run_torch(theirs, input_ids=ids[:, :14], **spans).loss
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_errs_no_more_than_transformers_own(family):
    def errors(seed):
        settings = tiny_settings(family, num_hidden_layers=6)
        theirs = torch_model(settings, "masked-lm", seed=seed)
        exact = to_numpy(run_torch(theirs, **BATCH).logits)
        ours = fm.load(theirs.state_dict(), config=settings, head="masked-lm", dtype="bfloat16")
        outputs = ours(**BATCH), run_torch(theirs.bfloat16(), **BATCH)
        return [np.mean((to_numpy(output.logits) - exact)[REAL] ** 2) for output in outputs]

    # One tiny model's error moves by a tenth with any change in the order of rounding.
    our_error, their_error = np.mean([errors(seed) for seed in range(6)], axis=0)
    assert 0 < our_error <= their_error
