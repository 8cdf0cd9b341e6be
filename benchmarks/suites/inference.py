"""UltraBERT-150M's encoder beside transformers and OpenVINO: full batches, and mixed lengths."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.rows import TOLERANCES, Call, Contestant, Row, ours, peer, portable
from benchmarks.harness.setting import by_device, device, scaled, target
from benchmarks.inputs import models
from benchmarks.peers import openvino

_CPU_SHAPES = (1, 32), (1, 128), (4, 512), (1, 2048), (1, 8192), (1, 32_768)
_ACCELERATOR_SHAPES = (64, 512), (4, 8192), (1, 32_768)
# By length and dtype.
_CPU_TARGETS = {
    (32, "float32"): {"transformers": 1.5},
    (32, "bfloat16"): {"transformers": 1.5},
    (512, "float32"): {"transformers": 2, "openvino": 1},
    (512, "bfloat16"): {"transformers": 1.5, "openvino": 1},
    (8192, "float32"): {"transformers": 4, "openvino": 2},
    (8192, "bfloat16"): {"transformers": 6, "openvino": 2},
}
# The settings of transformers that a CPU runs without --all. The others lose, or take minutes.
_USUAL_SETTINGS = {
    (32, "float32"): ("sdpa", "sdpa-compiled"),
    (128, "float32"): ("sdpa",),
    (512, "float32"): ("sdpa", "sdpa-compiled"),
    (2048, "float32"): ("sdpa",),
    (8192, "float32"): ("flex-compiled",),
    (32, "bfloat16"): ("sdpa",),
    (512, "bfloat16"): ("sdpa",),
    (8192, "bfloat16"): (),
}
# Each setting's attention, and whether the model is compiled.
SETTINGS = {
    "sdpa": ("sdpa", False),
    "sdpa-compiled": ("sdpa", True),
    "flex-compiled": ("flex_attention", True),
}
_LONGEST_TEXT = 1024


def rows() -> Iterator[Row]:
    for dtype in by_device(("float32", "bfloat16"), ("bfloat16",)):
        for shape in by_device(_CPU_SHAPES, _ACCELERATOR_SHAPES):
            yield _full_row(*shape, dtype)
        yield _mixed_row(dtype)


def _full_row(batch: int, length: int, dtype: str) -> Row:
    ids = _token_ids(batch, scaled(length))
    peers, limits = _peers(_theirs, ids, dtype, _USUAL_SETTINGS.get((length, dtype), ())), {}
    if target() == "cpu":
        peers.append(peer("openvino", openvino.encoder, ids, dtype))
        if length > 8192:  # With their dense masks, the peers take many minutes a call.
            peers, limits = [], {"added_bytes": 4e9}
    return Row(
        f"{batch}x{length}-{dtype}",
        [ours(_ours, ids, dtype), *portable(_ours, ids, dtype), *peers],
        ids.size,
        tolerance=TOLERANCES[dtype],
        targets=by_device(
            _CPU_TARGETS.get((length, dtype), {}), {"transformers": 1.6 if length == 512 else 2}
        ),
        limits=limits,
        flops=ids.size * models.ultrabert_flops(length),
        extra=(length, dtype) not in _USUAL_SETTINGS,
    )


def _mixed_row(dtype: str) -> Row:
    drawn = np.random.default_rng(0).lognormal(5, 0.9, by_device(16, scaled(256)))
    lengths = sorted(drawn.clip(8, _LONGEST_TEXT).astype(int).tolist(), reverse=True)
    texts = [_token_ids(1, length)[0] for length in lengths]
    job = _ours_mixed, texts, dtype
    return Row(
        f"mixed-{dtype}",
        [ours(*job), *portable(*job), *_peers(_theirs_mixed, texts, dtype, ())],
        sum(lengths),
        tolerance=TOLERANCES[dtype],
        targets=by_device({}, {"transformers": 2}),
        flops=sum(length * models.ultrabert_flops(length) for length in lengths),
        extra=True,
    )


def _peers(
    prepare: Callable[..., Call], inputs: Any, dtype: str, usual: tuple[str, ...]
) -> list[Contestant]:
    return [
        peer(f"transformers-{name}", prepare, inputs, dtype, *setting, extra=name not in usual)
        for name, setting in SETTINGS.items()
    ]


def _token_ids(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1, models.VOCAB_SIZE, (batch, length), np.int32)


def _our_model(dtype: str, attention: str) -> Any:
    import flaxmodels as fm

    return fm.load(models.ultrabert(), head="none", dtype=dtype, attention=attention)


def _ours(ids: np.ndarray, dtype: str, attention: str = "auto") -> Call:
    model = _our_model(dtype, attention)
    return lambda: model(ids).last_hidden_state


def _ours_mixed(texts: list[np.ndarray], dtype: str, attention: str = "auto") -> Call:
    """Packs the texts into rows first-fit. The call returns each text's first hidden state."""
    row_length = 1 << (len(texts[0]) - 1).bit_length()
    ids, segment_ids = np.zeros((2, len(texts), row_length), np.int32)
    used, starts = np.zeros(len(texts), int), []
    for number, text in enumerate(texts, 1):
        row = int(np.argmax(used + len(text) <= row_length))
        place = np.s_[row, used[row] : used[row] + len(text)]
        ids[place], segment_ids[place] = text, number
        starts.append((row, used[row]))
        used[row] += len(text)
    model, firsts = _our_model(dtype, attention), tuple(np.transpose(starts))
    ids, segment_ids = ids[used > 0], segment_ids[used > 0]
    return lambda: model(ids, segment_ids=segment_ids).last_hidden_state[firsts]


def _their_model(dtype: str, attention: str, compiled: bool) -> Any:
    import torch
    from transformers import AutoModel

    torch.set_grad_enabled(False)
    model = AutoModel.from_pretrained(
        models.ultrabert(), dtype=dtype, attn_implementation=attention
    )
    model = model.to(device())
    return torch.compile(model) if compiled else model


def _theirs(ids: np.ndarray, dtype: str, *setting: Any) -> Call:
    import torch

    model, inputs = _their_model(dtype, *setting), torch.tensor(ids, device=device())
    return lambda: model(inputs).last_hidden_state


def _theirs_mixed(texts: list[np.ndarray], dtype: str, *setting: Any) -> Call:
    """Returns a call that runs the texts in padded batches, sorted by length."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    model, size = _their_model(dtype, *setting), by_device(2, 32)
    tensors = [torch.tensor(text, device=device()) for text in texts]
    padded = [
        pad_sequence(tensors[i : i + size], batch_first=True) for i in range(0, len(texts), size)
    ]
    batches = [(ids, ids != 0) for ids in padded]
    return lambda: torch.cat([model(*batch).last_hidden_state[:, 0] for batch in batches])
