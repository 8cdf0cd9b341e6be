"""Loading a checkpoint: its time, and its peak memory beside that of an idle process.

`first-result` also runs 16 tokens, since transformers maps its file and reads it only on use. The
2B rows load UltraBERT's layers in the sizes of Gemma 2 2B: 5.2 GB of bfloat16.
"""

import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint import CONFIG, ultrabert_150m, written_once
from benchmarks.rows import TOLERANCES, Contestant, Row

_CONFIG_2B = CONFIG | {
    "architectures": ["UltrabertModel"],
    "vocab_size": 256_000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "dtype": "bfloat16",
}
_IDS = np.arange(1, 17)[None]


def rows(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    for name, folder, megabytes in [
        ("idle", None, 0),
        ("150M-float32", ultrabert_150m, 760),
        ("2B-bfloat16", _ones_2b, 5228),
    ]:
        ours = Contestant("flaxmodels", "jax", partial(_load, folder), ours=True)
        yield Row(name, [ours], megabytes, 0, "MB")
    contestants = [
        Contestant("flaxmodels", "jax", _our_first_result, ours=True),
        Contestant("transformers", "torch", _their_first_result),
    ]
    yield Row("first-result", contestants, 1, TOLERANCES["float32"], "loads")


def _ones_2b() -> Path:
    def write(folder: Path) -> None:
        import ml_dtypes

        from flaxmodels.configs import config_from_dict
        from flaxmodels.convert import names, pytorch, tensors
        from flaxmodels.loading.accounting import flat_shapes

        (folder / "config.json").write_text(json.dumps(_CONFIG_2B))
        shapes = flat_shapes(config_from_dict(_CONFIG_2B), "none")
        ones = {
            path: np.broadcast_to(ml_dtypes.bfloat16(1), shape) for path, shape in shapes.items()
        }
        stored = pytorch.export_tensors(ones, names.TABLES["ultrabert"], "none")
        tensors.write_safetensors(folder, stored)

    return written_once("ones-2b", write)


def _load(folder: Callable[[], Path] | None) -> Callable[[], Any]:
    import jax

    from flaxmodels import load

    jax.devices()
    # Another process writes the checkpoint, so that this one's peak is that of loading.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as writer:
        path = folder and writer.submit(folder).result()

    def call() -> None:
        if path:
            load(path)

    return call


def _our_first_result() -> Callable[[], Any]:
    from flaxmodels import load

    folder = ultrabert_150m()
    return lambda: load(folder)(_IDS).logits


def _their_first_result() -> Callable[[], Any]:
    import torch
    from transformers import UltrabertForMaskedLM

    torch.set_grad_enabled(False)
    folder = ultrabert_150m()
    return lambda: UltrabertForMaskedLM.from_pretrained(folder)(torch.tensor(_IDS)).logits
