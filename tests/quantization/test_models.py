"""Whole models: quantized as they load, run, sharded, saved and loaded again."""

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.convert.stored import flatten, unflatten
from flaxmodels.quantization import Quantized
from flaxmodels.sharding import make_mesh
from tests.quantization.test_matrices import unpacked
from tests.support.checkpoints import assert_same_params, edit_json, run_command, tiny_loaded
from tests.support.helpers import assert_close, tiny_batch

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma2") / "source"
    tiny_loaded("gemma2", "causal-lm", hidden_size=128).save(folder)
    return folder


def widened(m):
    """The plain model that a quantized one stands for."""

    def dense(path, weights):
        if not isinstance(weights, Quantized):
            return weights
        weights = jax.tree.map(np.asarray, weights)
        if weights.shape == weights.layer_shape:
            layers = [weights]
        else:
            layers = [jax.tree.map(lambda x, i=i: x[i], weights) for i in range(weights.shape[0])]
        rows = np.stack([unpacked(layer) for layer in layers]).astype(np.float32)
        return (rows if path.endswith("embedding") else rows.swapaxes(1, 2)).reshape(weights.shape)

    flat = {path: dense(path, x) for path, x in flatten(m.params, m.head).items()}
    return fm.LoadedModel(m.model, unflatten(flat, m.head))


@pytest.mark.parametrize(
    ("family", "head", "scheme"),
    [
        ("gemma2", "causal-lm", "int4"),
        ("modernbert", "masked-lm", "int8"),
        pytest.param("gemma3_text", "causal-lm", "int4", marks=pytest.mark.slow),
        pytest.param("llama", "causal-lm", "int8", marks=pytest.mark.slow),
        pytest.param("ultrabert", "masked-lm", "int4", marks=pytest.mark.slow),
    ],
)
def test_it_computes_what_transformers_does_with_the_rounded_weights(
    family, head, scheme, tmp_path
):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    plain = tiny_loaded(family, head)
    plain.save(tmp_path / "plain")
    m = fm.load(tmp_path / "plain", quantize=scheme)
    assert (m.quantize, m.num_parameters) == (scheme, plain.num_parameters)
    rounded = widened(m)
    for ours, original in zip(*map(jax.tree.leaves, (rounded.params, plain.params)), strict=True):
        assert_close(ours, original, {"int8": 0.01, "int4": 0.15}[scheme])

    rounded.save(tmp_path / "rounded")
    theirs = getattr(transformers, type(m.model).__name__).from_pretrained(
        tmp_path / "rounded", attn_implementation="eager"
    )
    ids = tiny_batch()["input_ids"]
    # Every product is reached another way here, through a rotation with its own rounding.
    assert_close(m(ids).logits, theirs(torch.tensor(ids)).logits, 5e-5)


def test_it_is_saved_and_loaded_again_on_any_mesh(source, tmp_path):
    m = fm.load(source, quantize="int4")
    m.save(tmp_path / "saved")
    assert_same_params(fm.load(tmp_path / "saved"), m)

    mesh = make_mesh(replica=1, fsdp=2, tensor=2, devices=jax.devices()[:4])
    for folder in (source, tmp_path / "saved"):
        sharded = fm.load(folder, quantize="int4", mesh=mesh)
        assert_same_params(sharded, m)
        table = sharded.params["model"]["embed_tokens"]["embedding"].values
        gate = sharded.params["model"]["layers"]["mlp"]["gate_proj"]["kernel"].values
        assert gate.addressable_shards[0].data.size * 4 == gate.size
        assert len(table.addressable_shards[0].data) * 2 == len(table)
    assert_close(sharded(**tiny_batch()).logits, m(**tiny_batch()).logits)

    with pytest.raises(fm.UserError, match="is in int4"):
        fm.load(tmp_path / "saved", quantize="int8")
    with pytest.raises(fm.UserError, match="transformers cannot read"):
        m.save(tmp_path / "other", format="transformers")
    assert not (tmp_path / "other").exists()
    edit_json(tmp_path / "saved" / "config.json", intermediate_size=48)
    with pytest.raises(fm.UserError, match="gate_proj/kernel/values is missing, or is not"):
        fm.load(tmp_path / "saved")


def test_the_command_quantizes_an_orbax_folder_as_it_would_the_original(source, tmp_path, capsys):
    fm.convert_checkpoint(source, tmp_path / "orbax")
    run_command(capsys, "convert", tmp_path / "orbax", tmp_path / "int4", "--quantize", "int4")
    assert_same_params(fm.load(tmp_path / "int4"), fm.load(source, quantize="int4"))

    assert fm.convert_checkpoint(tmp_path / "int4", tmp_path / "copy") == "orbax"
    other = fm.load(tmp_path / "int4", head="sequence-classification", dtype="bfloat16")
    assert (other.quantize, other.config.dtype) == ("int4", "bfloat16")


def test_an_unknown_scheme_is_named():
    with pytest.raises(fm.UserError, match="int3"):
        fm.load("anywhere", quantize="int3")
