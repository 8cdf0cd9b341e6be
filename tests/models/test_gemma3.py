"""What only Gemma 3 has: multimodal checkpoints, a halved window, and its tokenizer's ways."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import flaxmodels as fm
from flaxmodels import models
from flaxmodels.configs import config_from_dict
from flaxmodels.train import train
from tests.generation.conftest import gemma_like_tokenizer
from tests.models.test_decoders import CAUSAL, IDS
from tests.models.test_parity import FULL, SEQUENCE, SLIDING, run_torch, torch
from tests.support.checkpoints import assert_same_params, edit_json, torch_folder
from tests.support.helpers import assert_close, tiny_settings, tiny_torch_model, torch_model
from tests.train.tuning import tuning_config, write_records

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("quick_compile")

TEXT = "gemma3_text"
EAGER = {"attn_implementation": "eager"}
# As in Gemma 3's template, a system message opens the first turn, and content may come in parts.
TEMPLATE = (
    "{{ bos_token }}{% set has_system = messages[0].role == 'system' %}"
    "{% for turn in messages[has_system | int:] %}"
    "{% if (turn.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<start_of_turn>{{ 'user' if turn.role == 'user' else 'model' }}\n"
    "{{ messages[0].content + '\n\n' if has_system and loop.first }}"
    "{{ (turn.content if turn.content is string else turn.content[0].text) | trim }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "Hello there"},
    {"role": "assistant", "content": "hello"},
]
# The tokenizer's ids short of its last, and the ids that it gives to BOS and EOS.
VOCABULARY = {"vocab_size": 291, "bos_token_id": 2, "eos_token_id": 1}


@pytest.fixture(scope="module")
def tokenizer():
    """Its last token stands for an image and lies outside the model, as in the 1B checkpoint."""
    plain = gemma_like_tokenizer()
    definition, image = json.loads(plain.definition), "<image_soft_token>"
    added = definition["added_tokens"]
    added.append(added[0] | {"id": len(plain), "content": image})
    settings = plain.config | {"chat_template": TEMPLATE, "image_token": image}
    return fm.Tokenizer(json.dumps(definition), **settings)


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory, tokenizer):
    """A folder and transformers' model, which ignores the cap and the tie in `text_config`."""
    folder = tmp_path_factory.mktemp("gemma3")
    text = tiny_settings(TEXT, final_logit_softcapping=1.0, **VOCABULARY)
    outer = {"text_config": text, "tie_word_embeddings": False, "eos_token_id": [1, 5]}
    return folder, torch_folder(folder, "gemma3", CAUSAL, tokenizer, **outer)


@pytest.mark.parametrize("head", ["none", CAUSAL, SEQUENCE])
def test_each_layout_of_a_multimodal_checkpoint_loads_as_its_text_half(head, tmp_path, caplog):
    theirs = tiny_torch_model("gemma3", head, num_labels=3)
    theirs.save_pretrained(tmp_path / "older")
    theirs.save_pretrained(tmp_path / "newer", save_original_format=False)
    ours = fm.load(tmp_path / "older")
    assert (ours.head, ours.config.model_type) == (head, TEXT)
    assert "left out: vision_tower, multi_modal_projector" in caplog.text
    assert_same_params(fm.load(tmp_path / "newer"), ours)
    assert_same_params(fm.load(theirs.state_dict(), config=theirs.config), ours)

    ours.save(tmp_path / "ours")
    back = getattr(transformers, type(ours.model).__name__).from_pretrained(
        tmp_path / "ours", **EAGER
    )
    assert_close(run_torch(back, input_ids=IDS)[0], run_torch(theirs, input_ids=IDS)[0])


def test_only_the_vision_half_is_skipped(multimodal):
    theirs = multimodal[1]
    tensors = {**theirs.state_dict(), "model.audio_tower.weight": torch.ones(2)}
    with pytest.raises(fm.UserError, match=r"model\.audio_tower\.weight is unknown"):
        fm.load(tensors, config=theirs.config)
    with pytest.raises(fm.UserError, match="quantization_config"):
        config_from_dict(tiny_settings("gemma3", quantization_config={"bits": 4}))


def test_a_multimodal_checkpoint_verifies(multimodal):
    found = fm.verify(multimodal[0], length=24, mesh=None)
    assert found.passed, found
    assert "head" in [stage.name for stage in found.stages]


def test_a_chat_past_the_window_gets_transformers_greedy_tokens(multimodal):
    folder, theirs = multimodal
    ours = fm.load(folder)
    assert ours.config.eos_token_id == (1, 5)
    chat = [*CHAT, {"role": "user", "content": [{"type": "text", "text": "and now"}]}]
    options = {"add_generation_prompt": True, "return_dict": True}
    ids = ours.tokenizer.apply_chat_template(chat, **options)["input_ids"]
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, return_tensors="pt", **options
    )
    settings = {"max_new_tokens": 30, "min_new_tokens": 30}
    expected = theirs.generate(**prompt, **settings).tolist()
    assert len(set(expected[0][-30:])) > 5
    assert ours.generate(np.reshape(ids, (1, -1)), **settings).tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34},
        {"hidden_size": 5376, "head_dim": 128, "num_attention_heads": 32, "num_hidden_layers": 62},
    ],
    ids=["4b", "27b"],
)
def test_a_text_config_takes_transformers_defaults(text):
    scaling = {"rope_type": "linear", "factor": 8.0}
    text = text | {"model_type": TEXT, "sliding_window": 1024, "rope_scaling": scaling}
    ours = config_from_dict({"model_type": "gemma3", "text_config": text})
    theirs = transformers.Gemma3Config(text_config=text).text_config
    for name in ("layer_types", "rope_parameters", "query_pre_attn_scalar", "rms_norm_eps"):
        assert ours.to_dict()[name] == getattr(theirs, name)
    with torch.device("meta"):
        expected = transformers.Gemma3ForCausalLM(theirs).num_parameters()
    shapes = models.param_shapes(fm.Gemma3ForCausalLM(ours))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == expected


@pytest.mark.slow
def test_logits_at_the_270m_shape_past_the_window():
    widths = {"hidden_size": 640, "intermediate_size": 2048, "vocab_size": 262_144}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
    theirs = torch_model({"model_type": TEXT, "num_hidden_layers": 18, **widths, **heads}, CAUSAL)
    ours = fm.load(theirs.state_dict(), config=theirs.config)
    ids = np.random.default_rng(0).integers(262_144, size=(1, 640))
    with torch.no_grad():
        expected = run_torch(theirs, input_ids=ids, logits_to_keep=16).logits.numpy()
    logits = np.asarray(ours(ids, logits_to_keep=16).logits)
    print("Largest error:", np.abs(logits - expected).max(), "of", np.abs(expected).max())
    assert_close(logits, expected)


def test_the_bidirectional_window_is_halved_once_however_often_it_is_saved(tmp_path):
    theirs = torch_folder(tmp_path / "first", TEXT, "none", use_bidirectional_attention=True)
    fm.load(tmp_path / "first").save(tmp_path / "second")
    back = type(theirs).from_pretrained(tmp_path / "second", **EAGER)
    assert torch.equal(run_torch(back, input_ids=IDS)[0], run_torch(theirs, input_ids=IDS)[0])
    config = fm.load(back.state_dict(), config=back.config).config
    assert (config.sliding_window, config.window(SLIDING)) == (8, (4, 4))
    assert config.replace(is_causal=False) == config
    for change in ({"is_causal": True}, {"use_bidirectional_attention": False}):
        assert config.replace(**change).window(SLIDING) == (7, 0)


def test_older_keys_win_as_overrides():
    config = config_from_dict(tiny_settings(TEXT)).replace(
        rope_theta=5.0, rope_local_base_freq=3.0, sliding_window_pattern=3
    )
    assert config.rope(FULL) == {"rope_type": "linear", "factor": 8.0, "rope_theta": 5.0}
    assert config.rope(SLIDING) == {"rope_type": "default", "rope_theta": 3.0}
    assert config.layer_types == (SLIDING, SLIDING, FULL)
    with pytest.raises(fm.UserError, match="no setting attn_logit_softcapping"):
        config.replace(attn_logit_softcapping=50.0)


def test_peft_puts_a_runs_adapter_on_the_multimodal_base(multimodal, tmp_path):
    peft, (base, theirs) = pytest.importorskip("peft"), multimodal
    data = write_records(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 8)
    settings = {"lora.rank": 2, "lora.export": "adapter", "optimizer.learning_rate": 1e-2}
    run = settings | {"out": tmp_path / "run", "data.length": 48}
    adapter = train(tuning_config("sft", base, data, run)).export
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **EAGER)
    model = peft.PeftModel.from_pretrained(model, str(adapter))
    assert not any("vision" in name and "lora" in name for name in model.state_dict())
    expected = run_torch(model, input_ids=IDS).logits
    assert (expected - run_torch(theirs, input_ids=IDS).logits).abs().max() > 0.1
    assert_close(fm.load(adapter, base=base)(IDS).logits, expected)


@pytest.mark.slow
def test_pefts_adapter_of_both_halves_is_merged_into_the_text_half(multimodal, tmp_path):
    peft, base = pytest.importorskip("peft"), multimodal[0]
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base, **EAGER),
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False),
    )
    model.save_pretrained(tmp_path)
    stored = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    assert any("vision_tower" in name for name in stored)
    assert_close(fm.load(tmp_path, base=base)(IDS).logits, run_torch(model, input_ids=IDS).logits)


@pytest.mark.slow
def test_an_embedder_trains_and_its_dense_modules_are_refused(tokenizer, tmp_path):
    library = pytest.importorskip("sentence_transformers.sentence_transformer")
    settings = {"use_bidirectional_attention": True, **VOCABULARY}
    torch_folder(init := tmp_path / "init", TEXT, "none", tokenizer, **settings)
    assert fm.verify(init, length=24, mesh=None)
    pairs = [{"query": "abc"[n % 3] * (n + 1), "positive": "xyz " * (n + 1)} for n in range(8)]
    data = write_records(tmp_path / "pairs.jsonl", pairs)
    export = train(tuning_config("embed", init, data, {"out": tmp_path / "run"})).export
    theirs = library.SentenceTransformer(str(export), device="cpu", model_kwargs=EAGER)
    texts = ["a text that is longer than the window", "short"]
    assert_close(fm.pipeline("embedding", export)(texts), theirs.encode(texts))

    theirs.append(library.modules.Dense(32, 8))
    theirs.save(str(dense := tmp_path / "dense"))
    with pytest.raises(fm.UserError, match="Dense"):
        fm.pipeline("embedding", dense)
    with pytest.raises(fm.UserError, match="Dense"):
        train(tuning_config("embed", dense, data, {"out": tmp_path / "other"}))
    assert_same_params(fm.load(dense), fm.load(export))


def test_a_tokenizer_may_exceed_the_model_by_its_image_token_alone(tokenizer, tmp_path):
    torch_folder(init := tmp_path / "init", TEXT, CAUSAL, tokenizer, **VOCABULARY)
    edit_json(init / "tokenizer_config.json", image_token=None)
    data = write_records(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    with pytest.raises(fm.UserError, match="292 tokens, and the model only 291"):
        train(tuning_config("sft", init, data, {"out": tmp_path / "run"}))


def test_a_multimodal_config_is_tied_by_its_outer_key_and_never_bidirectional():
    outer = {"model_type": "gemma3", "text_config": {"tie_word_embeddings": False}}
    assert config_from_dict(outer).tie_word_embeddings
    assert not config_from_dict(outer | {"tie_word_embeddings": False}).tie_word_embeddings
    with pytest.raises(fm.UserError, match="use_bidirectional_attention"):
        config_from_dict(outer | {"text_config": {"use_bidirectional_attention": True}})
