"""The checkpoints that the contestants load, as transformers folders.

A small model keeps its family and its tokenizer, and has three narrow layers of random weights.
Under `--quick` all are small.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.files import written_once
from benchmarks.harness.setting import is_quick
from benchmarks.inputs import texts

VOCAB_SIZE = 49_152

_WIDTH, _MLP, _LAYERS, _RADIUS = 768, 1024, 24, 128
_ULTRABERT = {
    "model_type": "ultrabert",
    "architectures": ["UltrabertForMaskedLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": _WIDTH,
    "intermediate_size": _MLP,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 6,
    "dtype": "float32",
}
_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}


def ultrabert_flops(length: int) -> float:
    """Returns one token's forward FLOPs in UltraBERT-150M's layers. Every third one is global."""
    reach = min(_RADIUS, length - 1)
    keys = (length + 2 * (1 + 2 * reach - reach * (reach + 1) / length)) / 3
    return _LAYERS * _WIDTH * (8 * _WIDTH + 6 * _MLP + 4 * keys)


def ultrabert_head_flops() -> float:
    return 2 * _WIDTH * (2 * _WIDTH + VOCAB_SIZE)


def ultrabert(small: bool = False) -> Path:
    """Returns a masked LM of UltraBERT-150M's shape, with a tokenizer learnt from the texts."""
    return _ultrabert(small or is_quick())


def modernbert(head: str = "masked-lm", small: bool = False) -> Path:
    """Returns ModernBERT-base's folder. Any head but the masked-LM head is random."""
    small = small or is_quick()
    return _modernbert(small) if head == "masked-lm" else _with_head(head, small)


def smollm2(small: bool = False) -> Path:
    return _smollm2(small or is_quick())


@written_once
def gemma_2_2b(folder: Path) -> None:
    """Writes a model of Gemma 2 2B's shape: 5.2 GB of bfloat16, with no tokenizer."""
    from flaxmodels.configs import Gemma2Config

    shape = _SMALL | {"num_key_value_heads": 1, "vocab_size": VOCAB_SIZE} if is_quick() else {}
    config = Gemma2Config(architectures=("Gemma2ForCausalLM",), dtype="bfloat16", **shape)
    _write_random(folder, config.to_dict(), "causal-lm")


@written_once
def _ultrabert(folder: Path, small: bool) -> None:
    shutil.copytree(texts.tokenizer(), folder, dirs_exist_ok=True)
    _write_random(folder, _ULTRABERT | (_SMALL if small else {}), "masked-lm")


@written_once
def _modernbert(folder: Path, small: bool) -> None:
    _download("answerdotai/ModernBERT-base", folder, "masked-lm", _SMALL if small else {})


@written_once
def _smollm2(folder: Path, small: bool) -> None:
    shape = _SMALL | {"num_key_value_heads": 1} if small else {}
    _download("HuggingFaceTB/SmolLM2-135M-Instruct", folder, "causal-lm", shape)


@written_once
def _with_head(folder: Path, head: str, small: bool) -> None:
    import flaxmodels as fm

    labels = {} if head == "question-answering" else {"id2label": dict(enumerate(texts.LABELS))}
    model = fm.load(_modernbert(small), head=head, **labels)
    if head == "token-classification":
        model.tokenizer = model.tokenizer.with_prefix_space()
    model.save(folder)


def _download(name: str, folder: Path, head: str, shape: dict[str, int]) -> None:
    """Copies a model, so that no contestant waits for the hub. A new `shape` has random weights."""
    from huggingface_hub import hf_hub_download

    files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    for file in files if shape else [*files, "model.safetensors"]:
        shutil.copyfile(hf_hub_download(name, file), folder / file)
    if shape:
        _write_random(folder, json.loads((folder / "config.json").read_text()) | shape, head)


def _write_random(folder: Path, fields: dict[str, Any], head: str) -> None:
    import jax.numpy as jnp

    from flaxmodels.configs import config_from_dict
    from flaxmodels.convert import names, pytorch, tensors
    from flaxmodels.loading.accounting import flat_shapes

    config, rng = config_from_dict(fields), np.random.default_rng(0)
    # Runs of a pool of prime length serve as well as fresh draws, and are far quicker.
    pool = (0.02 * rng.standard_normal(10_000_019, np.float32)).astype(jnp.dtype(config.dtype))

    def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = np.resize(np.roll(pool, rng.integers(len(pool))), shape)
        # Gemma 2 adds the 1 to a norm's weights itself.
        is_scale = len(shape) == 1 and name.endswith("weight") and config.model_type != "gemma2"
        return (values + 1).astype(pool.dtype) if is_scale else values

    shapes = flat_shapes(config, head)
    blank = {path: np.broadcast_to(pool[0], shape) for path, shape in shapes.items()}
    stored = pytorch.export_tensors(blank, names.TABLES[config.model_type], head)
    (folder / "config.json").write_text(json.dumps(fields))
    tensors.write_safetensors(folder, ((name, drawn(name, x.shape)) for name, x in stored))
