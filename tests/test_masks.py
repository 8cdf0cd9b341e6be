"""`show-mask` draws what the models use."""

import json

import numpy as np
import pytest
from PIL import Image

import flaxmodels as fm
from flaxmodels.mask_drawing import Mask
from tests.support.checkpoints import run_command, tiny_tokenizer, torch_folder
from tests.support.helpers import DECODERS, FAMILIES, tiny_settings, tiny_torch_model

TEXT = "the sky is blue " * 4


def without_weights(folder, family, tokenizer=True, **settings):
    files = tiny_tokenizer().files() if tokenizer else {}
    files["config.json"] = json.dumps(tiny_settings(family, **settings)).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [*((family, {}) for family in (*FAMILIES, *DECODERS)), ("gemma2", {"is_causal": False})],
)
def test_the_masks_are_where_transformers_attends(family, settings, tmp_path):
    torch = pytest.importorskip("torch")
    masks = fm.attention_masks(without_weights(tmp_path, family, **settings), TEXT)
    ids = torch.tensor([tiny_tokenizer().encode(TEXT)])
    attentions = tiny_torch_model(family, "none", **settings)(
        ids, output_attentions=True
    ).attentions
    by_layer = {layer: mask.array() for mask in masks for layer in mask.layers}
    assert sorted(by_layer) == list(range(len(attentions))) and ids.shape[1] > 10
    for layer, weights in enumerate(attentions):
        np.testing.assert_array_equal(by_layer[layer], (weights[0] > 0).any(0).numpy())


def test_cells_of_several_tokens_give_the_share_that_is_seen():
    mask = Mask("sliding_attention", (0,), (1, 0), tuple("abcde"))
    np.testing.assert_allclose(mask.shares(3), [[0.75, 0, 0], [0.25, 0.75, 0], [0, 0.5, 1]])


def test_the_terminal_drawing_of_a_config_alone(tmp_path, capsys):
    folder = without_weights(tmp_path, "gemma2", tokenizer=False, sliding_window=2)
    status, output, errors = run_command(capsys, "show-mask", folder, "a [b] \x1b[2J")
    assert (status, "each word" in errors) == (0, True)
    assert output.splitlines()[:5] == [
        "Local layers 0, 2",
        "A token sees itself, 1 before it and none after it.",
        "a            ██····",
        "[b]          ████··",
        "\\x1b[2J      ··████",
    ]
    (folder / "text.txt").write_text("a [b]\r\n\x1b[2J\r\n", "utf-8-sig")
    assert run_command(capsys, "show-mask", folder, "--file", folder / "text.txt")[1] == output
    assert run_command(capsys, "show-mask", folder, " ")[0] == 2


def test_the_image_shows_the_band_and_replaces_nothing(tmp_path, capsys):
    command = "show-mask", without_weights(tmp_path, "ultrabert"), TEXT, "--image"
    path = tmp_path / "mask.png"
    assert run_command(capsys, *command, path)[0] == 0
    is_blue = np.asarray(Image.open(path))[..., 0] == 30
    masks = fm.attention_masks(tmp_path, TEXT)
    for half, mask in zip(np.split(is_blue, 2, axis=1), masks, strict=True):
        assert half.sum() / 768**2 == pytest.approx(mask.array().mean(), abs=0.02)
    for wrong, cause in [(path, "exists"), ("mask.txt", ".png"), (path / "a.png", "Cannot write")]:
        status, _, errors = run_command(capsys, *command, wrong)
        assert (status, cause in errors) == (2, True)


def test_an_adapter_has_the_masks_of_its_base(tmp_path, capsys):
    peft = pytest.importorskip("peft")
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = torch_folder(base, "gemma2", "causal-lm")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(adapter)
    expected = run_command(capsys, "show-mask", base, TEXT)
    assert run_command(capsys, "show-mask", adapter, TEXT, "--base", base)[:2] == (0, expected[1])
