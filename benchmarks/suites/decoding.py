"""Greedy generation beside transformers and llama.cpp: SmolLM2, and Gemma 2 2B's shape.

A `decode` row counts new tokens after a short prompt, whose time is included. A `first-token` row
counts the prompts' tokens, so its time for a call is the time to the first token. In float32 the
tokens must agree. In bfloat16, where near ties send them apart, a prompt's logits must.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness.rows import TOLERANCES, Call, Row, ours, peer, portable
from benchmarks.harness.setting import by_device, device, scaled, target
from benchmarks.inputs import models
from benchmarks.peers import llama_cpp

# By batch size: the (prompt, new) tokens of a `decode` row, and the prompt of a `first-token` row.
_ON_CPU = {
    "smollm2": {1: ((16, 64), 128), 16: ((4, 24), 32)},
    "gemma-2b": {1: ((2, 16), 32), 16: ((1, 4), 4)},
}
_ON_ACCELERATOR = {"gemma-2b": {1: ((32, 256), 1024), 16: ((32, 256), 512)}}
# Each model's folder and parameters.
_MODELS = {"smollm2": (models.smollm2, 134.5e6), "gemma-2b": (models.gemma_2_2b, 2614e6)}
_BITS = {"float32": 32, "bfloat16": 16, "int8": 8.25, "int4": 4.5}
# The rows that a CPU runs without --all, and their peers.
_USUAL = {
    "smollm2-float32-1x-decode": ("transformers", "transformers-compiled", "llama.cpp"),
    "smollm2-bfloat16-1x-decode": ("transformers", "transformers-compiled"),
    "smollm2-int8-1x-decode": ("llama.cpp",),
    "gemma-2b-bfloat16-1x-decode": ("transformers",),
    "gemma-2b-int8-1x-decode": ("llama.cpp",),
}
_CHECKED = np.array([[5, 6]])


class _Job(NamedTuple):
    model: str
    weights: str
    ids: np.ndarray
    new: int

    @property
    def folder(self) -> Callable[[], Path]:
        return _MODELS[self.model][0]

    @property
    def is_quantized(self) -> bool:
        return self.weights.startswith("int")


def rows() -> Iterator[Row]:
    for model, by_batch in by_device(_ON_CPU, _ON_ACCELERATOR).items():
        for weights in _BITS if model == "smollm2" else ("bfloat16", "int8", "int4"):
            for batch, ((short, new), long) in by_batch.items():
                yield _row(_Job(model, weights, _prompts(batch, short), scaled(new)))
                yield _row(_Job(model, weights, _prompts(batch, scaled(long)), 1))


def _row(job: _Job) -> Row:
    batch, decodes = len(job.ids), job.new > 1
    name = f"{job.model}-{job.weights}-{batch}x-{'decode' if decodes else 'first-token'}"
    peers: dict[str, tuple[Any, ...]] = {}
    if not job.is_quantized:
        peers = {
            "transformers": (_theirs, job, False),
            "transformers-compiled": (_theirs, job, True),
        }
    if target() == "cpu":
        peers["llama.cpp"] = llama_cpp.timer, job.folder, job.weights, *job.ids.shape, job.new
    usual = _USUAL.get(name, ())
    factor = 1 if (target(), job.model) == ("cpu", "gemma-2b") else 2
    return Row(
        name,
        [
            ours(_ours, job),
            *portable(_ours, job),
            *(peer(x, *how, extra=x not in usual) for x, how in peers.items()),
        ],
        batch * job.new if decodes else job.ids.size,
        tolerance=0 if job.weights == "float32" else TOLERANCES["bfloat16"],
        targets={"transformers": factor} if decodes and batch == 1 and not job.is_quantized else {},
        flops=2 * _MODELS[job.model][1] * batch * job.new * decodes,
        bytes_read=_MODELS[job.model][1] * _BITS[job.weights] / 8 * job.new * decodes,
        extra=name not in _USUAL,
    )


def _prompts(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(20, 20_000, (batch, length))


def _ours(job: _Job, attention: str = "auto") -> Call:
    import flaxmodels as fm

    options = {"quantize": job.weights} if job.is_quantized else {"dtype": job.weights}
    model = fm.load(job.folder(), attention=attention, **options)
    logits = model(_CHECKED, use_cache=True).logits if job.weights == "bfloat16" else None

    def call() -> Any:
        ids = model.generate(job.ids, max_new_tokens=job.new, eos_token_id=None)
        return ids if job.weights == "float32" else logits

    return call


def _theirs(job: _Job, compiled: bool) -> Call:
    import torch
    from transformers import AutoModelForCausalLM, CompileConfig

    torch.set_grad_enabled(False)
    # transformers takes SDPA where the model allows it: not for Gemma 2, whose cap it lacks.
    model = AutoModelForCausalLM.from_pretrained(job.folder(), dtype=job.weights).to(device())
    logits = model(torch.tensor(_CHECKED, device=device())).logits
    prompts = torch.tensor(job.ids, device=device())
    settings: dict[str, Any] = {"max_new_tokens": job.new, "eos_token_id": None, "pad_token_id": 0}
    if compiled:
        config = CompileConfig(mode="reduce-overhead" if device() == "cuda" else "default")
        config._compile_all_devices = True
        settings |= {"cache_implementation": "static", "compile_config": config}

    def call() -> Any:
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
        assert ids.shape[1] == prompts.shape[1] + job.new
        return ids if job.weights == "float32" else logits

    return call
