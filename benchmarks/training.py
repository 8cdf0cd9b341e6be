"""A whole pretraining step of UltraBERT-150M beside transformers with PyTorch's fused AdamW.

Both mask 15% for one head, since transformers has no second. The paper's mix masks 14% on average.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.checkpoint import VOCAB_SIZE, ultrabert_150m
from benchmarks.rows import TOLERANCES, Contestant, Row, our_attention

_LENGTH, _RATIO, _MASK_ID = 2048, 0.15, 1
_BATCH = {"cpu": 1, "cuda": 20}
# Without bfloat16 instructions, PyTorch takes minutes for one such step on a CPU.
_DTYPES = {"cpu": ("float32", "bfloat16"), "cuda": ("bfloat16",)}
# Flex attention has no backward pass on a CPU.
_PEERS = {"sdpa": ("sdpa", False), "sdpa-compiled": ("sdpa", True)}
_CUDA_PEERS = {**_PEERS, "flex-compiled": ("flex_attention", True)}


def rows(device: str) -> Iterator[Row]:
    batch = _BATCH[device]
    for dtype in _DTYPES[device]:
        ours = [
            Contestant(name, "jax", partial(_ours, batch, dtype, unroll), ours=True)
            for name, unroll in {"flaxmodels": False, "flaxmodels-unrolled": True}.items()
            if device == "cuda" or not unroll
        ]
        peers = [
            Contestant(
                f"transformers-{name}", "torch", partial(_theirs, batch, dtype, device, *how)
            )
            for name, how in (_CUDA_PEERS if device == "cuda" else _PEERS).items()
        ]
        yield Row(f"{batch}x{_LENGTH}-{dtype}", [*ours, *peers], batch * _LENGTH, TOLERANCES[dtype])
    if device == "cuda":
        ours = Contestant("flaxmodels", "jax", partial(_ours_mixed, batch), ours=True)
        yield Row(f"{batch}x{_LENGTH}-two-heads", [ours], batch * _LENGTH, TOLERANCES["bfloat16"])


def _masked(batch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The masked ids, and each row's masked positions and their labels."""
    rng = np.random.default_rng(0)
    ids = rng.integers(2, VOCAB_SIZE, (batch, _LENGTH), np.int32)
    positions = np.sort(rng.random(ids.shape).argsort()[:, : int(_RATIO * _LENGTH)])
    labels = np.take_along_axis(ids, positions, axis=1)
    np.put_along_axis(ids, positions, _MASK_ID, axis=1)
    return ids, positions, labels


def _our_step(settings: dict[str, Any]) -> Any:
    import jax

    from flaxmodels.configs.run_files import load_run_config
    from flaxmodels.sharding import make_mesh
    from flaxmodels.train import TrainStep

    rope = {"model.rope_parameters.full_attention.rope_theta": 2_560_000.0}
    config = load_run_config("ultrabert-150m", settings | rope | {"attention": our_attention()})
    return TrainStep(config, make_mesh(devices=jax.devices()[:1]))


def _stepping(step: Any, batch: Any) -> Callable[[], Any]:
    import flaxmodels as fm

    state = step.init_state(fm.load(ultrabert_150m()).params)

    def call() -> Any:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"], metrics["gradient_norm"]

    return call


def _ours(batch: int, dtype: str, unroll: bool) -> Callable[[], Any]:
    from flaxmodels.train.data.rows import Row
    from flaxmodels.train.objectives.masked_lm import MaskedRow

    step = _our_step(
        {"batch_size": batch, "dtype": dtype, "unroll": unroll, "objective.mask_ratios": [_RATIO]}
    )
    examples = [
        MaskedRow(Row(ids, np.ones_like(ids)), "mask_15", positions, labels)
        for ids, positions, labels in zip(*_masked(batch), strict=True)
    ]
    return _stepping(step, step.layout.assemble(examples, step.objective.collate))


def _ours_mixed(batch: int) -> Callable[[], Any]:
    step = _our_step({"batch_size": batch, "unroll": True})
    return _stepping(step, step.random_batch())


def _theirs(
    batch: int, dtype: str, device: str, attention: str, compiled: bool
) -> Callable[[], Any]:
    import torch
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_pretrained(ultrabert_150m(), attn_implementation=attention)
    model = model.to(device).train()
    model.sparse_prediction = True
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, 1e-7, (0.9, 0.95), weight_decay=0.1, fused=True)
    forward = torch.compile(model) if compiled else model

    ids, positions, targets = (torch.tensor(x, device=device).long() for x in _masked(batch))
    labels = torch.full_like(ids, -100).scatter(1, positions, targets)

    def call() -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(ids, labels=labels).loss
        loss.backward()
        norm = None
        if not optimizer.state:
            # For the comparison only: PyTorch's own float32 norm of so many values is inexact.
            norm = sum(weight.grad.double().square().sum() for weight in weights).sqrt()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    return call
