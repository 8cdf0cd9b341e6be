"""Loading a checkpoint: its time, and its peak memory beside that of an idle process.

`first-result` also runs 16 tokens, since transformers maps its file and reads it only on use. The
2B rows load Gemma 2 2B's shape: 5.2 GB of bfloat16.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint import gemma_2_2b, in_another_process, ultrabert_150m
from benchmarks.rows import TOLERANCES, Contestant, Row

_IDS = np.arange(1, 17)[None]


def rows(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    for name, folder, megabytes in [
        ("idle", None, 0),
        ("150M-float32", ultrabert_150m, 760),
        ("2B-bfloat16", gemma_2_2b, 5228),
    ]:
        ours = Contestant("flaxmodels", "jax", partial(_load, folder), ours=True)
        yield Row(name, [ours], megabytes, 0, "MB")
    contestants = [
        Contestant("flaxmodels", "jax", _our_first_result, ours=True),
        Contestant("transformers", "torch", _their_first_result),
    ]
    yield Row("first-result", contestants, 1, TOLERANCES["float32"], "loads")


def _load(folder: Callable[[], Path] | None) -> Callable[[], Any]:
    import jax

    from flaxmodels import load

    jax.devices()
    path = folder and in_another_process(folder)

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
