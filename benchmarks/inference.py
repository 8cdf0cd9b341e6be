"""UltraBERT-150M's encoder beside transformers: full batches, and texts of mixed length."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.checkpoint import VOCAB_SIZE, ultrabert_150m
from benchmarks.rows import TOLERANCES, Contestant, Row, our_attention

# The (batch, length) of each row, then how many texts of mixed length.
_WORKLOADS = {
    "cpu": ([(1, 32), (4, 512), (1, 8192), (1, 32_768)], 16),
    "cuda": ([(64, 512), (4, 8192), (1, 32_768)], 256),
}
_DTYPES = {"cpu": ("float32", "bfloat16"), "cuda": ("bfloat16",)}
_LONGEST_TEXT = 1024
# transformers takes texts of mixed length sorted, in padded batches of this many.
_TEXTS_A_BATCH = {"cpu": 2, "cuda": 32}


def rows(device: str) -> Iterator[Row]:
    shapes, texts = _WORKLOADS[device]
    lengths = np.random.default_rng(0).lognormal(5, 0.9, texts).clip(8, _LONGEST_TEXT).astype(int)
    for dtype in _DTYPES[device]:
        for shape in shapes:
            ids = _token_ids(*shape)
            # At this length transformers' dense masks and attention take a CPU many minutes a call.
            peers = (
                () if device == "cpu" and shape[1] > 8192 else _peers(_theirs, ids, dtype, device)
            )
            ours = Contestant("flaxmodels", "jax", partial(_ours, ids, dtype), ours=True)
            yield Row(f"{shape[0]}x{shape[1]}-{dtype}", [ours, *peers], ids.size, TOLERANCES[dtype])

        mixed = [_token_ids(1, length)[0] for length in sorted(lengths, reverse=True)]
        ours = Contestant("flaxmodels", "jax", partial(_ours_mixed, mixed, dtype), ours=True)
        peers = _peers(_theirs_mixed, mixed, dtype, device)
        yield Row(f"mixed-{dtype}", [ours, *peers], int(lengths.sum()), TOLERANCES[dtype])


def _peers(prepare: Callable[..., Any], inputs: Any, dtype: str, device: str) -> list[Contestant]:
    settings = {"sdpa": ("sdpa", False), "sdpa-compiled": ("sdpa", True)}
    settings["flex-compiled"] = ("flex_attention", True)
    return [
        Contestant(
            f"transformers-{name}", "torch", partial(prepare, inputs, dtype, device, *setting)
        )
        for name, setting in settings.items()
    ]


def _token_ids(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1, VOCAB_SIZE, (batch, length), np.int32)


def _our_model(dtype: str) -> Any:
    import flaxmodels as fm

    return fm.load(ultrabert_150m(), head="none", dtype=dtype, attention=our_attention())


def _ours(ids: np.ndarray, dtype: str) -> Callable[[], Any]:
    model = _our_model(dtype)
    return lambda: model(ids).last_hidden_state


def _ours_mixed(texts: list[np.ndarray], dtype: str) -> Callable[[], Any]:
    """Each text's first state, from rows into which the texts are packed first-fit."""
    row_length = 1 << (len(texts[0]) - 1).bit_length()
    ids, segment_ids = np.zeros((2, len(texts), row_length), np.int32)
    used, starts = np.zeros(len(texts), int), []
    for number, text in enumerate(texts, 1):
        row = int(np.argmax(used + len(text) <= row_length))
        place = np.s_[row, used[row] : used[row] + len(text)]
        ids[place], segment_ids[place] = text, number
        starts.append((row, used[row]))
        used[row] += len(text)
    model, firsts = _our_model(dtype), tuple(np.transpose(starts))
    ids, segment_ids = ids[used > 0], segment_ids[used > 0]
    return lambda: model(ids, segment_ids=segment_ids).last_hidden_state[firsts]


def _their_model(dtype: str, device: str, attention: str, compiled: bool) -> Any:
    import torch
    from transformers import AutoModel

    torch.set_grad_enabled(False)
    model = AutoModel.from_pretrained(ultrabert_150m(), dtype=dtype, attn_implementation=attention)
    model = model.to(device)
    return torch.compile(model) if compiled else model


def _theirs(ids: np.ndarray, dtype: str, device: str, *setting: Any) -> Callable[[], Any]:
    import torch

    model, inputs = _their_model(dtype, device, *setting), torch.tensor(ids, device=device)
    return lambda: model(inputs).last_hidden_state


def _theirs_mixed(
    texts: list[np.ndarray], dtype: str, device: str, *setting: Any
) -> Callable[[], Any]:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    model, size = _their_model(dtype, device, *setting), _TEXTS_A_BATCH[device]
    tensors = [torch.tensor(text, device=device) for text in texts]
    padded = [
        pad_sequence(tensors[i : i + size], batch_first=True) for i in range(0, len(texts), size)
    ]
    batches = [(ids, ids != 0) for ids in padded]
    return lambda: torch.cat([model(*batch).last_hidden_state[:, 0] for batch in batches])
