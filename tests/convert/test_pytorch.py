"""Checkpoints that transformers wrote come in, and go out again for transformers to load."""

import json
import os

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import flaxmodels as fm
from flaxmodels.convert import tensors
from tests.support.checkpoints import assert_same_params, edit_json, torch_folder
from tests.support.helpers import (
    ENCODER_HEADS,
    FAMILIES,
    assert_close,
    tiny_batch,
    tiny_torch_model,
    torch_model,
)

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.usefixtures("quick_compile")

BIASES = {
    "ultrabert": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 2},
    "modernbert": {
        "attention_bias": True,
        "mlp_bias": True,
        "norm_bias": True,
        "classifier_bias": True,
    },
}
EMBEDDING = {
    "ultrabert": "ultrabert.embed_tokens.weight",
    "modernbert": "model.embeddings.tok_embeddings.weight",
}
DECODER = {"ultrabert": "cls.weight", "modernbert": "decoder.weight"}
BATCH = tiny_batch()
REAL = BATCH["attention_mask"] == 1


def torch_output(model):
    with torch.no_grad():
        return model(**{name: torch.tensor(values) for name, values in BATCH.items()})[0].numpy()


def edit_tensors(folder, edit):
    stored = load_file(folder / "model.safetensors")
    save_file(edit(stored) or stored, folder / "model.safetensors")


@pytest.mark.parametrize("head", ENCODER_HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_is_identical_and_transformers_loads_it(tmp_path, family, head):
    model = torch_folder(tmp_path / "in", family, head, **BIASES[family])
    fm.load(tmp_path / "in").save(tmp_path / "out")

    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    assert after.keys() == before.keys()
    for name in before:
        np.testing.assert_array_equal(after[name], before[name], strict=True)
    again, report = type(model).from_pretrained(
        tmp_path / "out", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    np.testing.assert_array_equal(torch_output(again), torch_output(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_imported_weights_give_pytorchs_logits(tmp_path, family):
    model = torch_folder(tmp_path, family, tie_word_embeddings=False, **BIASES[family])
    assert_close(np.asarray(fm.load(tmp_path)(**BATCH).logits)[REAL], torch_output(model)[REAL])


@pytest.mark.parametrize("family", FAMILIES)
def test_tied_weights_under_either_name(tmp_path, family):
    model = torch_folder(tmp_path, family, tie_word_embeddings=True)
    table = model.get_input_embeddings().weight.detach().numpy()
    names = EMBEDDING[family], DECODER[family]

    def keep(matrices):
        edit_tensors(tmp_path, lambda all: {k: all[k] for k in all.keys() - names} | matrices)
        return fm.load(tmp_path)

    for kept in (names[:1], names[1:], names):
        loaded = keep(dict.fromkeys(kept, table))
        assert_close(np.asarray(loaded(**BATCH).logits)[REAL], torch_output(model)[REAL])
    loaded.params["model"]["embed_tokens"]["embedding"] *= 0.5
    model.get_input_embeddings().weight.data = torch.tensor(table * 0.5)
    assert_close(np.asarray(loaded(**BATCH).logits)[REAL], torch_output(model)[REAL])
    with pytest.raises(fm.UserError, match="tie_word_embeddings=False"):
        keep({names[0]: table, names[1]: table + 1})


@pytest.mark.parametrize("family", FAMILIES)
def test_shards(tmp_path, family):
    model = torch_folder(tmp_path / "whole", family)
    model.save_pretrained(tmp_path / "shards", max_shard_size="45KB")
    shards = sorted((tmp_path / "shards").glob("*.safetensors"))
    assert len(shards) == 3
    assert_same_params(fm.load(tmp_path / "shards"), fm.load(tmp_path / "whole"))
    shards[1].unlink()
    with pytest.raises(fm.UserError, match=shards[1].name):
        fm.load(tmp_path / "shards")


def test_transformers_reads_our_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "MAX_SHARD_BYTES", 45_000)
    model = torch_folder(tmp_path / "in", "ultrabert")
    fm.load(tmp_path / "in").save(tmp_path / "out")
    assert (tmp_path / "out/model-00003-of-00003.safetensors").exists()
    again = type(model).from_pretrained(tmp_path / "out", attn_implementation="eager")
    np.testing.assert_array_equal(torch_output(again), torch_output(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_never_passes_through_float16(tmp_path, family):
    model = tiny_torch_model(family).to(torch.bfloat16)
    model.get_input_embeddings().weight.data[5, :2] = torch.tensor([1e5, 1e-10])
    expected = np.array([1e5, 1e-10], ml_dtypes.bfloat16)
    model.save_pretrained(tmp_path / "in")
    fm.convert_checkpoint(tmp_path / "in", tmp_path / "orbax")
    fm.convert_checkpoint(tmp_path / "orbax", tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")[EMBEDDING[family]]
    np.testing.assert_array_equal(exported[5, :2], expected, strict=True)

    for loaded in (fm.load(tmp_path / "in"), fm.load(model.state_dict(), config=model.config)):
        table = np.asarray(loaded.params["model"]["embed_tokens"]["embedding"])
        np.testing.assert_array_equal(table[5, :2], expected, strict=True)
    for source in ("in", "orbax"):
        with pytest.raises(fm.UserError, match="too large for float16"):
            fm.load(tmp_path / source, dtype="float16")


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_dtype_is_the_checkpoints_own_unless_another_is_asked_for(tmp_path, stored):
    model = tiny_torch_model("modernbert").to(getattr(torch, stored))
    model.save_pretrained(tmp_path)
    for asked in (None, "float32", torch.bfloat16):
        loaded = fm.load(tmp_path, dtype=asked)
        name = str(asked or stored).removeprefix("torch.")
        assert {leaf.dtype.name for leaf in jax.tree.leaves(loaded.params)} == {name}
        assert loaded.model.dtype == loaded.config.dtype == name
        expected = model.model.layers[2].mlp.Wo.weight.to(getattr(torch, name)).T
        assert_close(fm.layer_params(loaded.params, 2)["mlp"]["down_proj"]["kernel"], expected, 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_with_and_without_a_prefix(tmp_path, family):
    torch_folder(tmp_path, family, "none")
    bare = fm.load(tmp_path)
    edit_tensors(tmp_path, lambda stored: {f"model.{k}": v for k, v in stored.items()})
    assert_same_params(fm.load(tmp_path), bare)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("head", [None, "none", "token-classification"])
def test_every_faulty_tensor_is_named(tmp_path, family, head):
    torch_folder(tmp_path, family)
    stored = load_file(tmp_path / "model.safetensors")
    missing, misshapen, integer = [n for n in sorted(stored) if "layers.1." in n][:3]
    del stored[missing]
    shape = stored[misshapen].shape
    stored[misshapen] = stored[misshapen][1:]
    stored[integer] = stored[integer].astype(np.int8)
    stored["model.layers.3.mlp_norm.weight"] = np.ones(32, np.float32)
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(fm.UserError) as error:
        fm.load(tmp_path, head=head)
    assert set(str(error.value).split("\n  ")[1:]) == {
        f"{missing} is missing",
        f"{misshapen} has the shape {list(stored[misshapen].shape)}, expected {list(shape)}",
        f"{integer} is I8, expected one of float32, bfloat16, float16",
        "model.layers.3.mlp_norm.weight is unknown",
    }


def test_a_missing_head_is_not_filled_in(tmp_path):
    torch_folder(tmp_path, "ultrabert", "none")
    edit_json(tmp_path / "config.json", architectures=["UltrabertForMaskedLM"])
    with pytest.raises(fm.UserError, match=r"cls\.weight is missing"):
        fm.load(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_head_alone_is_drawn_and_announced(tmp_path, caplog, family):
    torch_folder(tmp_path, family)
    own = fm.load(tmp_path)
    assert not caplog.text
    new = fm.load(tmp_path, head="sequence-classification", num_labels=5)
    assert caplog.text.strip().endswith("train them: classifier/bias, classifier/kernel.")
    classifier = new.params.pop("classifier")
    assert classifier["kernel"].shape == (32, 5)
    assert np.std(classifier["kernel"]) > 0
    own.params = {name: own.params[name] for name in new.params}
    assert_same_params(new, own)


def test_a_classifier_is_kept_only_for_its_own_task(tmp_path, caplog):
    model = torch_folder(tmp_path, "ultrabert", "sequence-classification", num_labels=3)
    trained = model.classifier.weight.detach().numpy().T
    kept = fm.load(tmp_path, id2label={0: "a", 1: "b", 2: "c"})
    np.testing.assert_array_equal(kept.params["classifier"]["kernel"], trained)
    assert not caplog.text
    assert fm.load(tmp_path, num_labels=4).params["classifier"]["kernel"].shape == (32, 4)
    other = fm.load(tmp_path, head="token-classification")
    assert not np.allclose(other.params["classifier"]["kernel"], trained)
    assert caplog.text.count("random until") == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_state_dicts_and_pickles(tmp_path, family):
    model = torch_folder(tmp_path, family)
    expected = fm.load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_params(fm.load(tmp_path), expected)

    model.config.architectures = None
    loaded = fm.load(model.state_dict(), config=model.config)
    for weight in model.parameters():
        weight.data.zero_()
    assert loaded.head == "masked-lm"
    assert_same_params(loaded, expected)


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch_folder(tmp_path, "ultrabert")
    (tmp_path / "model.safetensors").unlink()
    torch.save({"norm.weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(fm.UserError, match="more than weights"):
        fm.load(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("content", [b"", b"hello world", b"<html>"])
def test_a_file_that_is_no_pickle_is_named(tmp_path, content):
    torch_folder(tmp_path, "ultrabert")
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(fm.UserError, match=r"Cannot read pytorch_model\.bin"):
        fm.load(tmp_path)


def test_the_published_config_is_exported_without_its_code(shared, tmp_path):
    config = json.loads((shared / "reference/configs/UltraBERT-150M/config.json").read_text())
    small = {"hidden_size": 12, "head_dim": 2, "intermediate_size": 4, "prediction_head_size": 4}
    model = torch_model(config | small, "masked-lm")
    fm.load(model.state_dict(), config=config | small).save(tmp_path)
    assert "auto_map" not in (tmp_path / "config.json").read_text()
    names = load_file(tmp_path / "model.safetensors").keys()
    assert len(names) == 221
    assert {"cls.weight", "head.linear1.weight", "ultrabert.layers.23.mlp.up_proj.weight"} < names
