"""A whole pretraining step of UltraBERT-150M beside transformers with PyTorch's fused AdamW.

Both mask 15% for one head, since transformers has no second. The paper's mix masks 14% on average.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness import steps
from benchmarks.harness.rows import TOLERANCES, Call, Row, ours, peer, portable
from benchmarks.harness.setting import by_device, device, is_rehearsal, scaled, target
from benchmarks.inputs import models
from benchmarks.suites import inference

_LENGTH, _RATIO, _MASK_ID = 2048, 0.15, 1


def rows() -> Iterator[Row]:
    batch = by_device(1, 20)
    tokens = batch * scaled(_LENGTH)
    forward = models.ultrabert_flops(_LENGTH) + _RATIO * models.ultrabert_head_flops()
    for dtype in by_device(("float32", "bfloat16"), ("bfloat16",)):
        contestants = [ours(_ours, batch, dtype), *portable(_ours, batch, dtype)]
        # Without bfloat16 instructions, PyTorch takes many minutes for one such step.
        is_slow = (target(), dtype) == ("cpu", "bfloat16")
        # On a GPU the last setting is the fastest, and should compile while ours does.
        for name, (attention, compiled) in by_device(iter, reversed)(inference.SETTINGS.items()):
            is_usual = not compiled if is_slow else compiled
            patience = 50 if is_slow and is_usual else None
            traits = {"warms_up": True, "extra": not is_usual, "patience": patience}
            # Flex attention has no backward pass on a CPU.
            if target() == "cuda" or attention == "sdpa":
                job = batch, dtype, "sdpa" if is_rehearsal() else attention, compiled
                contestants.append(peer(f"transformers-{name}", _theirs, *job, **traits))
        yield Row(
            f"{batch}x{_LENGTH}-{dtype}",
            contestants,
            tokens,
            tolerance=TOLERANCES[dtype],
            targets={"transformers": 2.5 if dtype == "float32" else 2},
            flops=3 * forward * tokens,
        )
    if target() != "cpu":
        yield Row(f"{batch}x{_LENGTH}-two-heads", [ours(_ours_mixed, batch)], tokens)


def _masked(batch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the masked ids, each row's masked positions, and the labels at those positions."""
    rng = np.random.default_rng(0)
    ids = rng.integers(2, models.VOCAB_SIZE, (batch, scaled(_LENGTH)), np.int32)
    positions = np.sort(rng.random(ids.shape).argsort()[:, : int(_RATIO * ids.shape[1])])
    labels = np.take_along_axis(ids, positions, axis=1)
    np.put_along_axis(ids, positions, _MASK_ID, axis=1)
    return ids, positions, labels


def our_step(settings: dict[str, Any], small: bool = False) -> Any:
    """Returns the preset's training step for the benchmark's model."""
    import jax

    from flaxmodels.configs import config_from_dict
    from flaxmodels.configs.run_files import load_run_config
    from flaxmodels.sharding import make_mesh
    from flaxmodels.train import TrainStep
    from flaxmodels.train.objectives import SpecialTokens, make_objective

    config = load_run_config("ultrabert-150m", {"data.length": scaled(_LENGTH)} | settings)
    model = config_from_dict(json.loads((models.ultrabert(small) / "config.json").read_text()))
    objective = make_objective(config, model, SpecialTokens())
    return TrainStep(config, make_mesh(devices=jax.devices()[:1]), objective)


def our_state(step: Any, small: bool = False) -> Any:
    import flaxmodels as fm

    return step.init_state(fm.load(models.ultrabert(small)).params)


def _ours(batch: int, dtype: str, attention: str = "auto") -> Call:
    from flaxmodels.train.data.rows import Row
    from flaxmodels.train.objectives.masked_lm import MaskedRow

    step = our_step(
        {
            "batch_size": batch,
            "dtype": dtype,
            "attention": attention,
            "objective.mask_ratios": [_RATIO],
        }
    )
    examples = [
        MaskedRow(Row(ids, np.ones_like(ids)), "mask_15", positions, labels)
        for ids, positions, labels in zip(*_masked(batch), strict=True)
    ]
    return steps.ours(step, our_state(step), step.layout.assemble(examples, step.objective.collate))


def _ours_mixed(batch: int) -> Call:
    from flaxmodels.train.planning.random_batches import random_batch

    step = our_step({"batch_size": batch})
    return steps.ours(step, our_state(step), random_batch(step.config, step.objective, step.layout))


def _theirs(batch: int, dtype: str, attention: str, compiled: bool) -> Call:
    import torch
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_pretrained(models.ultrabert(), attn_implementation=attention)
    model.sparse_prediction = True
    ids, positions, targets = (torch.tensor(x, device=device()).long() for x in _masked(batch))
    labels = torch.full_like(ids, -100).scatter(1, positions, targets)

    def loss() -> Any:
        return model(ids, labels=labels).loss

    return steps.TorchStep(model, steps.compiled(loss, model) if compiled else loss, dtype)
