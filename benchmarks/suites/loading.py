"""Loading and converting a checkpoint, and `flaxmodels --help`.

A load also runs two tokens, since transformers maps its file and reads it only on use. We convert
to Orbax's format, and the peer, which has no other, to its own.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import programs
from benchmarks.harness.files import new_path
from benchmarks.harness.rows import TOLERANCES, Call, Row, ours, peer
from benchmarks.harness.setting import device
from benchmarks.inputs import models

Model = Callable[[], Path]

_IDS = np.array([[5, 6]])
# Each model's folder, its head in transformers, its dtype and its megabytes.
_MODELS: dict[str, tuple[Model, str, str, int]] = {
    "smollm2": (models.smollm2, "CausalLM", "bfloat16", 269),
    "150M": (models.ultrabert, "MaskedLM", "float32", 760),
    "2B": (models.gemma_2_2b, "CausalLM", "bfloat16", 5228),
}


def rows() -> Iterator[Row]:
    if device() != "cpu":
        return
    yield Row("help", [programs.command(lambda _: ["--help"])], 1, "call", limits={"seconds": 0.5})
    for name in ("150M", "2B"):
        model, head, dtype, megabytes = _MODELS[name]
        contestants = [ours(_our_load, model), peer("transformers", _their_load, model, head)]
        limits = {"added_bytes": 1.3e6 * megabytes} if name == "2B" else {}
        yield Row(f"load-{name}", contestants, megabytes, "MB", TOLERANCES[dtype], limits=limits)
    for name, (model, head, _, megabytes) in _MODELS.items():
        contestants = [
            ours(_our_conversion, model),
            programs.command(partial(_arguments, model), lambda _, out: _our_embedding(out)),
            peer("transformers", _their_conversion, model, head),
        ]
        yield Row(f"convert-{name}", contestants, megabytes, "MB", 0, extra=name == "2B")


def _our_load(model: Model) -> Call:
    from flaxmodels import load

    folder = model()
    return lambda: load(folder)(_IDS).logits


def _their_load(model: Model, head: str) -> Call:
    import torch

    folder, load = model(), _loader(head)
    torch.set_grad_enabled(False)
    return lambda: load(folder)(torch.tensor(_IDS)).logits


def _arguments(model: Model, out: Path) -> list[Any]:
    return ["convert", model(), out]


def _our_conversion(model: Model) -> Call:
    from flaxmodels import convert_checkpoint

    folder = model()

    def call() -> Call:
        convert_checkpoint(folder, out := new_path())
        return partial(_our_embedding, out)

    return call


def _our_embedding(folder: Path) -> Any:
    from flaxmodels import load

    return load(folder).params["model"]["embed_tokens"]["embedding"]


def _their_conversion(model: Model, head: str) -> Call:
    folder, load = model(), _loader(head)

    def call() -> Call:
        load(folder).save_pretrained(out := new_path())
        return lambda: load(out).get_input_embeddings().weight

    return call


def _loader(head: str) -> Callable[[Path], Any]:
    import transformers

    return getattr(transformers, f"AutoModelFor{head}").from_pretrained
