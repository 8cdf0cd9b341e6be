"""A whole fine-tuning step of each objective, beside its peer with PyTorch's fused AdamW.

The weights are ModernBERT-base's and SmolLM2-135M's, and the texts are sentences of Python's
documentation. Both sides get the same batch, already tokenized, and pad or pack it their own way.
TRL runs without gradient checkpointing, which would slow it. The first losses must agree, which
says nothing for dpo, where both are log 2: tests/train/test_replies.py compares that one.
"""

import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint import SCRATCH_VARIABLE, written_once
from benchmarks.rows import TOLERANCES, Contestant, Row, our_attention

MODERNBERT, SMOLLM2 = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"cpu": "float32", "cuda": "bfloat16"}
# By what a batch is larger than that of a CPU.
SCALES = {"cpu": 1, "cuda": 32}
LENGTH = 512

Records = list[dict[str, Any]]
Call = Callable[[], Any]

# A text has from 1 to so many sentences.
_PAIR = {"query": 1, "positive": 6}
_EXCHANGE = {"prompt": 3, "completion": 6}
_PREFERENCE = {"prompt": 2, "chosen": 4, "rejected": 4}
_LORA_RANK = 16


def rows(device: str) -> Iterator[Row]:
    def row(name: str, preset: str, roles: dict[str, int], size: int, **settings: Any) -> Row:
        count = size * SCALES[device]
        records = partial(_records, roles, count)
        init, peer, theirs = SMOLLM2, "trl", _trl
        if preset == "embed":
            init, peer, theirs = MODERNBERT, "sentence-transformers", _sentence_transformers
        contestants = [
            Contestant(
                "flaxmodels", "jax", partial(ours, device, preset, init, records, settings), True
            ),
            Contestant(peer, "torch", partial(theirs, device, preset, records, settings)),
        ]
        return Row(name, contestants, count, TOLERANCES[DTYPES[device]], "examples")

    yield row("embed", "embed", _PAIR, 8)
    yield row("embed-cached", "embed", _PAIR, 16, accumulation=2)
    yield row("sft", "sft", _EXCHANGE, 4)
    yield row("sft-lora", "sft", _EXCHANGE, 4, lora={"rank": _LORA_RANK})
    yield row("dpo", "dpo", _PREFERENCE, 3)


def sentences(count: int, most: int, seed: int) -> list[str]:
    """Texts of 1 to `most` consecutive sentences."""
    known, rng = _sentences(), np.random.default_rng(seed)
    spans = zip(rng.integers(len(known), size=count), rng.integers(most, size=count), strict=True)
    return [" ".join(known[start : start + 1 + more]) for start, more in spans]


def ours(
    device: str, preset: str, init: str, records: Callable[[], Records], settings: dict[str, Any]
) -> Call:
    """A preset's step on one batch of all the records. The call returns the loss."""
    from flaxmodels.configs.run_files import load_run_config
    from flaxmodels.train import prepare, trainer
    from flaxmodels.train.run_folder import RunFolder

    folder, batch = Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE])), records()
    (folder / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in batch))
    data = {"train": folder / "train.jsonl", "holdout": 0, "length": LENGTH}
    common = {"init": init, "data": data, "batch_size": len(batch), "steps": 10**6}
    common |= {"dtype": DTYPES[device], "attention": our_attention()}
    config, run = load_run_config(preset, common | settings), RunFolder(folder / "run")
    prepare.prepare(config, run, None)
    step, feed = trainer.step_and_feed(config, run)
    state = trainer.first_state(step, None)
    with feed.batches(0, 1) as batches:
        arrays = next(batches)

    def call() -> Any:
        nonlocal state
        state, metrics = step(state, arrays)
        return metrics["loss"]

    return call


def torch_step(device: str, model: Any, loss: Callable[[], Any]) -> Call:
    """Backward, clipping and AdamW for a loss of `model`. The call returns the loss."""
    import torch

    weights = [each for each in model.to(device).train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-8, fused=True)

    def call() -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=DTYPES[device] == "bfloat16"):
            value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return call


@functools.cache
def _sentences() -> list[str]:
    """Written once, since the contestants' Pythons may have different documentation."""

    def write(folder: Path) -> None:
        from pydoc_data.topics import topics

        text = " ".join(" ".join(topics.values()).split())
        prose = re.findall(r"(?<=\. )[A-Z][a-zA-Z ,'-]{20,200}\.", text)
        (folder / "config.json").write_text(json.dumps(list(dict.fromkeys(prose))))

    return json.loads((written_once("sentences", write) / "config.json").read_text())


def _records(roles: dict[str, int], count: int) -> Records:
    columns = [sentences(count, most, seed) for seed, most in enumerate(roles.values())]
    return [dict(zip(roles, texts, strict=True)) for texts in zip(*columns, strict=True)]


def _sentence_transformers(
    device: str, preset: str, records: Callable[[], Records], settings: dict[str, Any]
) -> Call:
    from sentence_transformers.sentence_transformer import SentenceTransformer, losses
    from sentence_transformers.util import batch_to_device

    model, batch = SentenceTransformer(MODERNBERT, device=device), records()
    model.max_seq_length, loss = LENGTH, losses.MultipleNegativesRankingLoss(model)
    if parts := settings.get("accumulation"):
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=len(batch) // parts)
    columns = [batch_to_device(model.preprocess([x[k] for x in batch]), device) for k in _PAIR]
    return torch_step(device, model, lambda: loss([*map(dict, columns)], None))


def _trl(
    device: str, preset: str, records: Callable[[], Records], settings: dict[str, Any]
) -> Call:
    import datasets
    import peft
    import trl
    from transformers import AutoModelForCausalLM

    def turn(role: str, text: str) -> Records:
        return [{"role": "user" if role == "prompt" else "assistant", "content": text}]

    load = partial(AutoModelForCausalLM.from_pretrained, SMOLLM2, dtype="float32")
    chats = [{role: turn(role, text) for role, text in each.items()} for each in records()]
    options = {"use_cpu": device == "cpu", "bf16": False, "gradient_checkpointing": False}
    others = {"ref_model": load()} if preset == "dpo" else {}
    if "lora" in settings:
        others["peft_config"] = peft.LoraConfig(r=_LORA_RANK, target_modules="all-linear")
    config, kind = (getattr(trl, preset.upper() + name) for name in ("Config", "Trainer"))
    arguments = config(os.environ[SCRATCH_VARIABLE], max_length=LENGTH, report_to=[], **options)
    trainer = kind(
        load(), args=arguments, train_dataset=datasets.Dataset.from_list(chats), **others
    )
    batch = trainer._prepare_inputs(trainer.data_collator(list(trainer.train_dataset)))
    return torch_step(device, trainer.model, lambda: trainer.compute_loss(trainer.model, {**batch}))
