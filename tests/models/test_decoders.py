"""Gemma 2, Gemma 3 and Llama against eager transformers, and their known faults."""

import dataclasses
import gc
import json

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels import models
from flaxmodels.configs import config_class, config_from_dict
from flaxmodels.layers.activations import activate
from tests.models.test_parity import BATCH, REAL, SEQUENCE, TOKEN, check, pair, run_torch, torch
from tests.support.checkpoints import assert_same_params
from tests.support.helpers import (
    DECODERS,
    VOCAB_SIZE,
    assert_close,
    tiny_model,
    tiny_settings,
    to_numpy,
)

pytestmark = pytest.mark.usefixtures("quick_compile")

CAUSAL = "causal-lm"
IDS = np.random.default_rng(0).integers(3, VOCAB_SIZE, (1, 24))
UNCAPPED = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def optimized(*case):
    return pytest.param(*case, marks=pytest.mark.optimized)


def slow(*case):
    return pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.optimized])


def run(model, params, ids, **inputs):
    return jax.jit(lambda params: model.apply({"params": params}, ids, **inputs))(params)


@pytest.mark.parametrize(
    ("family", "head", "overrides"),
    [
        ("gemma2", "none", {"num_hidden_layers": 3, "rope_theta": 300.0, **UNCAPPED}),
        optimized("gemma2", CAUSAL, {}),
        ("gemma2", SEQUENCE, {"num_hidden_layers": 2, "num_labels": 3, "attention_bias": True}),
        ("gemma2", TOKEN, {"num_hidden_layers": 2, "num_labels": 5, "rms_norm_eps": 0.1}),
        optimized(
            "gemma3_text", CAUSAL, {"final_logit_softcapping": 4.0, "attn_logit_softcapping": 1.0}
        ),
        ("gemma3_text", "none", {"use_bidirectional_attention": True, "sliding_window": 9}),
        optimized("llama", CAUSAL, {"rope_scaling": LLAMA3, "mlp_bias": True, "head_dim": 12}),
        slow("gemma2", CAUSAL, {"tie_word_embeddings": False, **UNCAPPED}),
        slow("gemma3_text", "none", {"num_hidden_layers": 8, "sliding_window_pattern": 6}),
        slow("gemma3_text", CAUSAL, {"tie_word_embeddings": False, "is_causal": False}),
        slow("gemma3_text", SEQUENCE, {"attention_bias": True, "rms_norm_eps": 0.1}),
        slow("llama", "none", {"num_key_value_heads": None}),
        slow("llama", SEQUENCE, {"num_labels": 1}),
        slow("llama", TOKEN, {"token_classification_bias": False}),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else x,
)
def test_outputs_loss_and_gradients(family, head, overrides):
    check(family, head, use_cache=False, **overrides)


@pytest.fixture(scope="module")
def gemma():
    return pair("gemma2", CAUSAL)


@pytest.mark.parametrize(
    "change", [{"query_pre_attn_scalar": 12}, *({name: None} for name in UNCAPPED)], ids=str
)
def test_the_tiny_model_depends_on_its_scale_and_each_cap(change, gemma):
    theirs = pair("gemma2", CAUSAL, **change)[0]
    moved = run_torch(theirs, **BATCH).logits - run_torch(gemma[0], **BATCH).logits
    assert moved.abs().max() > 0.1


def test_embeddings_and_positions_in_and_hidden_states_and_attentions_out(gemma):
    rng = np.random.default_rng(0)
    real = np.stack([np.arange(23) >= 6, np.arange(23) != 11])
    inputs = {
        "inputs_embeds": rng.standard_normal((2, 23, 32), np.float32),
        "attention_mask": real.astype(int),
        "position_ids": rng.integers(0, 500, (2, 23)),
        "output_hidden_states": True,
        "output_attentions": True,
    }
    expected, output = run_torch(gemma[0], **inputs), gemma[1](**inputs)
    for actual, wanted in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert_close(to_numpy(actual)[real], to_numpy(wanted)[real])
    for actual, wanted in zip(output.attentions, expected.attentions, strict=True):
        assert_close(to_numpy(actual).swapaxes(1, 2)[real], to_numpy(wanted).swapaxes(1, 2)[real])


@pytest.mark.parametrize(
    "kept", [3, np.array([0, 9, -1]), np.array([[1, 2, 3], [7, 0, 22]])], ids=str
)
def test_logits_to_keep(kept, gemma):
    inputs = {"input_ids": BATCH["input_ids"], "logits_to_keep": kept}
    expected = run_torch(gemma[0], **inputs).logits
    assert_close(gemma[1](**inputs).logits, expected)
    if isinstance(kept, int):
        assert_close(
            run(gemma[1].model, gemma[1].params, inputs.pop("input_ids"), **inputs)[0], expected
        )


@pytest.mark.parametrize("kept", [-1, [23], [-24], [0.5], [[0], [1], [2]]])
def test_bad_logits_to_keep(kept, gemma):
    with pytest.raises(fm.UserError, match="logits_to_keep"):
        gemma[1](BATCH["input_ids"], logits_to_keep=kept)


def test_packed_texts_have_their_own_logits_and_no_target_crosses_the_join(gemma):
    theirs, ours = gemma
    alone = [run_torch(theirs, input_ids=ids, labels=ids) for ids in np.split(IDS, [11], axis=1)]
    packed = ours(IDS, labels=IDS, segment_ids=1 + (np.arange(24)[None] >= 11))
    assert_close(packed.logits, torch.cat([each.logits for each in alone], dim=1))
    assert_close(packed.loss, (10 * alone[0].loss + 12 * alone[1].loss) / 22)


def test_the_sequence_head_reads_the_last_real_token_that_is_not_the_pad_id():
    theirs, ours = pair("llama", SEQUENCE, num_hidden_layers=1)
    ids = np.array([[0, 0, 5, 6, 7], [5, 6, 7, 0, 0], [5, 6, 7, 9, 9], [0, 0, 0, 0, 0]])
    mask = np.array([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    text, only_pads = (run_torch(theirs, input_ids=x).logits for x in (ids[:1, 2:], ids[3:]))
    assert_close(ours(ids, mask).logits, torch.cat([text, text, text, only_pads]))


def test_bidirectional_attention_opens_the_mask_here_and_in_the_export(tmp_path):
    theirs, _ = pair("gemma2", "none", num_hidden_layers=2, is_causal=False)
    settings = tiny_settings("gemma2", num_hidden_layers=2, use_bidirectional_attention=True)
    ours = fm.load(theirs.state_dict(), config=settings)
    ours.save(tmp_path)
    for each in (theirs, type(theirs).from_pretrained(tmp_path)):
        assert_close(to_numpy(ours(**BATCH)[0])[REAL], to_numpy(run_torch(each, **BATCH)[0])[REAL])
    assert fm.load(tmp_path, use_bidirectional_attention=False).config.is_causal
    with pytest.raises(fm.UserError, match="cannot use a cache"):
        ours(IDS, use_cache=True)


@pytest.mark.parametrize(
    ("family", "head"),
    [(x, head) for x in DECODERS for head in models.family_heads(config_class(x)())],
)
def test_conversion_both_ways(family, head, tmp_path):
    theirs, ours = pair(family, head, rope_scaling={"rope_type": "linear", "factor": 2.0})
    theirs.save_pretrained(tmp_path / "theirs")
    loaded = fm.load(tmp_path / "theirs")
    assert_same_params(loaded, ours)
    loaded.save(tmp_path / "ours")
    back, report = type(theirs).from_pretrained(
        tmp_path / "ours", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    assert torch.equal(run_torch(back, **BATCH)[0], run_torch(theirs, **BATCH)[0])


def test_the_frequencies_that_older_checkpoints_hold_are_ignored():
    theirs, ours = pair("llama", CAUSAL)
    older = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4), **theirs.state_dict()}
    assert_same_params(fm.load(older, config=ours.config), ours)


def test_token_10_depends_on_exactly_7_to_10():
    model, params = tiny_model("gemma2", "none", num_hidden_layers=1, sliding_window=4)
    altered = np.where(np.eye(25, 24), (IDS + 1) % VOCAB_SIZE, IDS)
    *states, unaltered = np.asarray(run(model, params, altered).last_hidden_state[:, 10])
    assert np.flatnonzero(np.abs(states - unaltered).max(axis=1) > 1e-5).tolist() == [7, 8, 9, 10]


def test_layers_1_3_and_5_are_global():
    model, params = tiny_model("gemma2", "none", num_hidden_layers=6)
    attentions = run(model, params, IDS, output_attentions=True).attentions
    assert [i for i, weights in enumerate(attentions) if weights[0, :, -1, 0].any()] == [1, 3, 5]


def test_gemma_2_takes_the_tanh_gelu_whatever_hidden_act_says():
    config = config_from_dict(tiny_settings("gemma2", hidden_act="gelu"))
    assert activate(config.hidden_activation, np.float32(-3)) == pytest.approx(-0.00364, abs=1e-5)


def test_the_scale_comes_from_query_pre_attn_scalar():
    shape = {"num_hidden_layers": 1, "head_dim": 16}
    theirs, ours = pair("gemma2", CAUSAL, query_pre_attn_scalar=64, **shape)
    assert ours.config.attention_scale == 1 / 8
    assert_close(ours(IDS).logits, run_torch(theirs, input_ids=IDS).logits)


@pytest.mark.parametrize(("width", "factor"), [(2304, 48), (3584, 59.75), (4608, 68)])
def test_the_embeddings_factor_is_rounded_to_bfloat16(width, factor):
    config = fm.Gemma2Config(hidden_size=width, vocab_size=4)
    params = {"embed_tokens": {"embedding": np.ones((4, width), np.float32)}}
    model = fm.Gemma2Model(config, "bfloat16")
    assert model.apply({"params": params}, np.array([1]), method="embed")[0, 0] == factor


def test_rope_overrides_win_over_the_file():
    config = config_from_dict(tiny_settings("llama", rope_theta=500.0, rope_scaling=LLAMA3))
    assert config.replace(rope_theta=9.0).rope_parameters == {**LLAMA3, "rope_theta": 9.0}
    linear = {"rope_type": "linear", "factor": 2.0}
    for key in ("rope_scaling", "rope_parameters"):
        assert config.replace(**{key: linear}).rope_parameters == {**linear, "rope_theta": 500.0}
    with pytest.raises(fm.UserError, match="one RoPE for all layers"):
        config.replace(rope_parameters={"full_attention": linear})


def published_settings(shared, size):
    return json.loads((shared / f"reference/configs/gemma-2-{size}/config.json").read_text())


@pytest.mark.parametrize(
    ("size", "count"), [("2b", 2_614_341_888), ("9b", 9_241_705_984), ("27b", 27_227_128_320)]
)
def test_the_published_configs_have_the_published_sizes(size, count, shared):
    model = fm.Gemma2ForCausalLM(config_from_dict(published_settings(shared, size)))
    assert sum(leaf.size for leaf in jax.tree.leaves(models.param_shapes(model))) == count


@pytest.mark.slow
def test_logits_at_the_full_2b_shape(shared):
    """Both sides compute in float32 from bfloat16 weights, widened a part at a time."""
    transformers = pytest.importorskip("transformers")
    settings = published_settings(shared, "2b") | {"sliding_window": 24}
    with torch.device("meta"):
        theirs = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**settings))
    # Runs of a pool of prime length are as good as fresh draws, and far quicker.
    rng = np.random.default_rng(0)
    pool = torch.from_numpy(rng.standard_normal(10_000_019, np.float32))

    def draw(name, weight):
        deviation = 0.3 if weight.ndim == 1 else 0.07 if "q_proj" in name else 0.03
        run = (deviation * pool.roll(int(rng.integers(len(pool))))).bfloat16()
        return run.repeat(weight.numel() // len(run) + 1)[: weight.numel()].view(weight.shape)

    tensors = {name: draw(name, weight) for name, weight in theirs.named_parameters()}
    ours = fm.load(tensors, config=settings)
    ours.model = dataclasses.replace(ours.model, dtype="float32")
    ids = rng.integers(0, 256_000, (1, 64))
    logits = np.asarray(ours(ids).logits)
    del ours
    gc.collect()

    theirs.load_state_dict(tensors, strict=False, assign=True)
    theirs.lm_head.weight = theirs.model.embed_tokens.weight
    theirs.model.rotary_emb = type(theirs.model.rotary_emb)(theirs.config)
    theirs.model.embed_tokens.embed_scale = torch.tensor(2304**0.5)
    del tensors
    for part in (
        theirs.model.embed_tokens,
        *theirs.model.layers,
        theirs.model.norm,
        theirs.lm_head,
    ):
        part.register_forward_pre_hook(lambda part, _: part.float() and None)
        part.register_forward_hook(lambda part, *_: part.bfloat16() and None)
    with torch.no_grad():
        expected = theirs.eval()(torch.tensor(ids)).logits
    print("Largest error:", np.abs(logits - expected.numpy()).max(), "of", expected.abs().max())
    assert_close(logits, expected, 1e-4)
