"""Random weights at published shapes, written once a run, for every contestant to load."""

import fcntl
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

SCRATCH_VARIABLE = "FLAXMODELS_BENCHMARK_SCRATCH"

VOCAB_SIZE, _HIDDEN, _MLP, _LAYERS = 49_152, 768, 1024, 24
CONFIG = {
    "model_type": "ultrabert",
    "architectures": ["UltrabertForMaskedLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": _HIDDEN,
    "intermediate_size": _MLP,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 6,
    "dtype": "float32",
}


def written_once(name: str, write: Callable[[Path], None]) -> Path:
    """A folder that the first contestant to ask for it writes, config.json included."""
    scratch = Path(os.environ[SCRATCH_VARIABLE])
    folder = scratch / name
    with (scratch / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "config.json").exists():
            folder.mkdir(exist_ok=True)
            write(folder)
    return folder


def in_another_process(write: Callable[[], Path]) -> Path:
    """Keeps the writing of a checkpoint out of this process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        return writer.submit(write).result()


def gemma_2_2b() -> Path:
    """A transformers folder with the causal-LM head: 5.2 GB of bfloat16."""

    def write(folder: Path) -> None:
        import ml_dtypes

        from flaxmodels.configs import Gemma2Config
        from flaxmodels.convert import names, pytorch, tensors
        from flaxmodels.loading.accounting import flat_shapes

        config = Gemma2Config(architectures=("Gemma2ForCausalLM",), dtype="bfloat16")
        # Runs of a pool of prime length serve as well as fresh draws, and are far quicker.
        rng = np.random.default_rng(0)
        pool = (0.02 * rng.standard_normal(10_000_019, np.float32)).astype(ml_dtypes.bfloat16)
        shapes = flat_shapes(config, "causal-lm")
        blank = {path: np.broadcast_to(pool[0], shape) for path, shape in shapes.items()}
        stored = (
            (name, np.resize(np.roll(pool, rng.integers(len(pool))), tensor.shape))
            for name, tensor in pytorch.export_tensors(blank, names.TABLES["gemma2"], "causal-lm")
        )
        (folder / "config.json").write_text(json.dumps(config.to_dict()))
        tensors.write_safetensors(folder, stored)

    return written_once("gemma-2-2b", write)


def ultrabert_150m() -> Path:
    """A transformers folder with the masked-LM head."""

    def write(folder: Path) -> None:
        save_file(_tensors(), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(CONFIG))

    return written_once("ultrabert-150m", write)


def _tensors() -> dict[str, np.ndarray]:
    square = _HIDDEN, _HIDDEN
    layer = {
        "input_layernorm": (_HIDDEN,),
        "post_attention_layernorm": (_HIDDEN,),
        **{f"self_attn.{name}_proj": square for name in "qkvo"},
        "mlp.gate_proj": (_MLP, _HIDDEN),
        "mlp.up_proj": (_MLP, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _MLP),
    }
    shapes = {
        "ultrabert.embed_tokens": (VOCAB_SIZE, _HIDDEN),
        **{f"ultrabert.layers.{i}.{name}": layer[name] for i in range(_LAYERS) for name in layer},
        "ultrabert.norm": (_HIDDEN,),
        "head.linear1": square,
        "head.linear2": square,
        "cls": (VOCAB_SIZE, _HIDDEN),
    }
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": 0.02 * rng.standard_normal(shape, np.float32) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
