"""Pruning: what must stay exact, the ranking against PyTorch's hooks, and the command."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from flax import traverse_util

import flaxmodels as fm
from flaxmodels.cli import main
from flaxmodels.errors import UserError
from flaxmodels.sharding import make_mesh
from flaxmodels.train import prune
from flaxmodels.train.data.rows import Row
from flaxmodels.train.model_configs import described_config
from flaxmodels.train.pruning.importance import activation_scores
from flaxmodels.train.pruning.target import changed_widths, target_config
from tests.support.helpers import VOCAB_SIZE, assert_close, tiny_model, tiny_torch_model
from tests.train import tiny

pytestmark = pytest.mark.usefixtures("quick_compile")

IDS = np.random.default_rng(0).integers(1, VOCAB_SIZE, (3, 16))
BIASES = {"attention_bias": True, "mlp_bias": True}
SHALLOW = {"num_hidden_layers": 2}


class Weights(dict):
    """A tiny model's weights by path, to change in place."""

    def __init__(self, family, head, **settings):
        self.model, params = tiny_model(family, head, **SHALLOW | settings)
        self.model = self.model.clone(attention="reference")
        super().__init__(traverse_util.flatten_dict(params, sep="/"))

    def named(self, *endings):
        return [weight for path, weight in self.items() if path.endswith(endings)]

    def of(self, *modules):
        return self.named(
            *(f"{module}/{name}" for module in modules for name in ("kernel", "bias"))
        )

    def loaded(self, tokenizer=None):
        return fm.LoadedModel(self.model, traverse_util.unflatten_dict(self, sep="/"), tokenizer)


def some(count, among, seed):
    return np.sort(np.random.default_rng(seed).permutation(among)[:count])


@pytest.mark.parametrize(
    ("family", "head"),
    [("ultrabert", "masked-lm"), ("modernbert", "none"), ("gemma2", "causal-lm")],
)
def test_pruning_to_the_same_size_changes_nothing(family, head):
    source = Weights(family, head).loaded()
    pruned = prune(source, IDS, to=source.config)
    assert pruned.config == source.config
    tiny.assert_identical(pruned.params, source.params)


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("ultrabert", "masked-lm", BIASES),
        ("gemma2", "causal-lm", {}),
        ("gemma3_text", "causal-lm", {}),
        ("llama", "token-classification", {}),
        pytest.param("llama", "causal-lm", {}, marks=pytest.mark.slow),
        pytest.param("gemma2", "sequence-classification", {}, marks=pytest.mark.slow),
        pytest.param("gemma2", "causal-lm", {"tie_word_embeddings": False}, marks=pytest.mark.slow),
        pytest.param(
            "ultrabert", "masked-lm", {"tie_word_embeddings": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_removing_silent_units_changes_no_logit(family, head, settings):
    # With an epsilon this large, leaving it as it was would show.
    weights = Weights(family, head, rms_norm_eps=0.05, **settings)
    config, channels = weights.model.config, some(12, 32, seed=0)
    for weight in weights.named("embed_tokens/embedding") + weights.of("o_proj", "down_proj"):
        weight[..., channels] = 0
    for weight in weights.of("linear2"):
        weight[..., channels if config.tie_word_embeddings else some(12, 32, seed=1)] = 0
    for weight in weights.of("linear1"):
        weight[..., some(10, 24, seed=2)] = 0
    groups = config.num_key_value_heads
    for layer in range(2):
        for weight in weights.of("up_proj"):
            weight[layer][..., some(15, 40, seed=layer)] = 0
        for weight in weights.of("v_proj"):
            weight[layer][..., some(groups // 2, groups, seed=2 * layer + 1), :] = 0

    widths = {"hidden_size": 20, "intermediate_size": 25}
    widths |= {"num_attention_heads": 2, "num_key_value_heads": groups // 2}
    widths |= {"prediction_head_size": 14} if family == "ultrabert" else {}
    source = weights.loaded()
    pruned = prune(source, IDS, **widths)
    assert {name: getattr(pruned.config, name) for name in widths} == widths
    assert_close(pruned(IDS).logits, source(IDS).logits)


def test_under_layer_norms_a_silent_channel_is_one_at_the_mean():
    weights, silent = Weights("modernbert", "none", num_hidden_layers=3, norm_eps=0.05), [3, 4, 9]
    silent = np.union1d(silent, np.arange(20, 25))
    kept = np.setdiff1d(np.arange(32), silent)
    weights["embed_norm/scale"][:] = 1.5
    for weight in weights.named("embed_tokens/embedding") + weights.of("o_proj", "down_proj"):
        weight[..., silent] = weight[..., kept].mean(axis=-1, keepdims=True)
    weights["first_layer/attention/v_proj/kernel"][:, 1] = 0
    weights["first_layer/mlp/up_proj/kernel"][:, some(9, 40, seed=9)] = 0
    for layer in range(2):
        weights["layers/attention/v_proj/kernel"][layer][:, 3 * layer] = 0
        weights["layers/mlp/up_proj/kernel"][layer][:, some(9, 40, seed=layer)] = 0
    source = weights.loaded()
    pruned = prune(source, IDS, hidden_size=24, num_attention_heads=3, intermediate_size=31)
    assert_close(pruned(IDS).last_hidden_state, source(IDS).last_hidden_state[..., kept])


@pytest.mark.parametrize(
    ("family", "settings"),
    [("ultrabert", BIASES), ("gemma2", {}), ("gemma3_text", {"rms_norm_eps": 0.5})],
)
def test_halving_the_head_size_keeps_the_scores_of_the_remaining_pairs(family, settings):
    weights = Weights(family, "none", num_hidden_layers=1, head_dim=12, **settings)
    # Under QK-norm, a query's other channels would count in its size.
    for weight in weights.of("k_proj", *["q_proj"] * weights.model.config.has_qk_norm):
        weight[..., 1::2] = 0
    source = weights.loaded()
    pruned = prune(source, ranking="random", head_dim=6)
    before, after = (each(IDS, output_attentions=True).attentions[0] for each in (source, pruned))
    assert before.max() > 0.5, "The scores must be far from uniform."
    assert_close(after, before)

    # Values and outputs go through one and the same orthonormal basis.
    old, new = (each.params["layers"]["attention"] for each in (source, pruned))
    values = [
        np.reshape(each["v_proj"]["kernel"], (-1, size)) for each, size in [(old, 12), (new, 6)]
    ]
    basis = np.linalg.lstsq(*values)[0]
    assert_close(basis.T @ basis, np.eye(6))
    assert_close(new["o_proj"]["kernel"], basis.T @ old["o_proj"]["kernel"])


def test_the_ranking_is_that_of_hooks_in_transformers():
    torch = pytest.importorskip("torch")
    reference = tiny_torch_model("llama", "causal-lm", num_attention_heads=8, head_dim=4)
    seen = {"embed": [], "heads": [], "mlp": []}
    for layer in reference.model.layers:
        watched = layer.self_attn.q_proj, layer.self_attn.o_proj, layer.mlp.down_proj
        for found, module in zip(seen.values(), watched, strict=True):
            module.register_forward_pre_hook(lambda _, x, found=found: found.append(x[0][0]))
    lengths = [16, 9, 12]
    with torch.no_grad():
        for ids, length in zip(IDS, lengths, strict=True):
            reference(torch.tensor(ids[None, :length]))
    expected = {
        kind: torch.stack([x.abs().mean(0) for x in found]).unflatten(0, (3, 2)).norm(dim=0)
        for kind, found in seen.items()
    }

    source = fm.load(reference.state_dict(), config=reference.config)
    real = np.int32(np.arange(16) < np.array([*lengths, 0])[:, None])
    ids = np.concatenate([IDS, IDS[:1]])
    scores = activation_scores(source, [Row(ids[:2], real[:2]), Row(ids[2:], real[2:])])
    for kind, found in scores.items():
        assert_close(found.reshape(2, -1), expected[kind], name=kind)


def test_query_heads_are_cut_within_their_groups_alike_on_any_mesh():
    weights = Weights("llama", "causal-lm", num_attention_heads=8, head_dim=4)
    source = weights.loaded()
    scores = activation_scores(source, [Row(IDS, np.ones_like(IDS))])["heads"].sum(axis=-1)
    for layer, groups in enumerate(scores.reshape(2, 2, 4)):
        weakest = groups.argsort()[:, :2] + [[0], [4]]
        weights["model/layers/attention/o_proj/kernel"][layer, weakest] = 0
    expected = weights.loaded()(IDS).logits
    source = Weights("llama", "causal-lm", num_attention_heads=8, head_dim=4).loaded()
    pruned = prune(source, IDS, num_attention_heads=4)
    assert pruned.config.num_key_value_heads == 2
    assert_close(pruned(IDS).logits, expected)

    mesh = make_mesh(replica=2, fsdp=2, tensor=2)
    sharded = prune(dataclasses.replace(source, mesh=mesh), IDS, num_attention_heads=4)
    tiny.assert_identical(jax.device_get(sharded.params), jax.device_get(pruned.params))
    assert not sharded.params["decoder"]["embedding"].is_fully_replicated


def test_the_presets_give_the_papers_chain():
    teacher = described_config("ultrabert-1.3b")
    middle = target_config(teacher, "ultrabert-380m", {})
    assert changed_widths(teacher, middle) == {
        "hidden_size": (2048, 1024),
        "intermediate_size": (5632, 3072),
        "head_dim": (256, 128),
        "prediction_head_size": (2048, 1024),
    }
    small = target_config(middle, "ultrabert-150m", {})
    assert small.rms_norm_eps == pytest.approx(1e-6 * 2048 / 768)
    assert small.replace(rms_norm_eps=1e-6) == described_config("ultrabert-150m")


def test_a_runs_file_stands_for_the_weights_that_it_starts_from(tmp_path):
    Weights("llama", "causal-lm").loaded().save(tmp_path / "start")
    (tmp_path / "run.yaml").write_text(f"base: tiny-clm\ninit: {tmp_path / 'start'}")
    assert described_config(tmp_path / "run.yaml") == described_config(tmp_path / "start")
    assert described_config(tmp_path / "start/config.json").intermediate_size == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name a target"),
        ({"hidden_size": 64}, "cannot raise hidden_size from 32 to 64"),
        ({"num_hidden_layers": 1}, "A width of llama must be one of"),
        ({"head_dim": 6}, "must divide 8"),
        ({"num_key_value_heads": 1}, "serve at most 2 of num_attention_heads"),
        ({"to": "ultrabert-150m"}, "model_type is ultrabert"),
        ({"head_dim": 4, "data": None}, "needs data"),
        ({"head_dim": 4, "data": IDS + VOCAB_SIZE}, "input_ids"),
        ({"head_dim": 4, "data": "book.txt"}, "no file at book.txt"),
        ({"hidden_size": 16, "data": __file__}, "no tokenizer"),
        ({"head_dim": 4, "rows": 0}, "at least 1"),
    ],
)
def test_a_bad_request_is_named(options, message):
    with pytest.raises(UserError, match=message):
        prune(Weights("llama", "causal-lm").loaded(), **{"data": IDS} | options)


def test_the_command_writes_what_transformers_loads(tmp_path, corpus_file, capsys):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    source, out = tmp_path / "source", tmp_path / "pruned"
    Weights("ultrabert", "masked-lm", vocab_size=300).loaded(tiny.tokenizer()).save(source)
    command = ["prune", str(source), str(out), "hidden_size=24", "num_attention_heads=3"]
    command += ["head_dim=4", f"--data={corpus_file}", "--rows=8", "--length=16", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(command)
    assert json.loads(capsys.readouterr().out)["num_key_value_heads"] == [4, 3]
    pruned = fm.load(out, attention="reference")
    assert pruned.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(out, attn_implementation="eager")
    assert_close(pruned(IDS).logits, theirs(torch.tensor(IDS)).logits)

    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "holds an earlier save" in capsys.readouterr().err
