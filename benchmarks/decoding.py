"""Greedy generation beside transformers and llama.cpp: SmolLM2, and Gemma 2 2B's shape.

A `decode` row counts new tokens after a short prompt, whose time is included. A `first-token` row
counts the prompts' tokens, so its time for a call is the time to the first token. In float32 the
tokens must agree. In bfloat16, where near ties send them apart, a prompt's logits must.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import llama_cpp
from benchmarks.checkpoint import gemma_2_2b, in_another_process
from benchmarks.rows import TOLERANCES, Contestant, Row

# By batch size: the (prompt, new) tokens of a `decode` row, and the prompt of a `first-token` row.
_ON_GPU = {1: ((32, 256), 1024), 16: ((32, 256), 512)}
_WORKLOADS = {
    "cpu": {
        "smollm2": {1: ((16, 64), 128), 16: ((4, 24), 32)},
        "gemma-2b": {1: ((2, 16), 32), 16: ((1, 4), 4)},
    },
    "cuda": {"gemma-2b": _ON_GPU},
}
_WEIGHTS = {
    "smollm2": ("float32", "bfloat16", "int8", "int4"),
    "gemma-2b": ("bfloat16", "int8", "int4"),
}
_CHECKED = np.array([[5, 6]])


class _Job(NamedTuple):
    folder: Callable[[], Path]
    weights: str
    ids: np.ndarray
    new: int

    @property
    def is_quantized(self) -> bool:
        return self.weights.startswith("int")


def rows(device: str) -> Iterator[Row]:
    for model, by_batch in _WORKLOADS[device].items():
        folder = _smollm2 if model == "smollm2" else gemma_2_2b
        for weights in _WEIGHTS[model]:
            for batch, ((short, new), long) in by_batch.items():
                decode = _Job(folder, weights, _prompts(batch, short), new)
                first = _Job(folder, weights, _prompts(batch, long), 1)
                name = f"{model}-{weights}-{batch}x"
                yield _row(f"{name}-decode", decode, batch * new, device)
                yield _row(f"{name}-first-token", first, batch * long, device)


def _row(name: str, job: _Job, tokens: int, device: str) -> Row:
    contestants = [Contestant("flaxmodels", "jax", partial(_ours, job), ours=True)]
    if not job.is_quantized:
        contestants += [
            Contestant(peer, "torch", partial(_theirs, job, device, compiled))
            for peer, compiled in [("transformers", False), ("transformers-compiled", True)]
        ]
    if device == "cpu":
        prepare = partial(llama_cpp.timer, job.folder, job.weights, *job.ids.shape, job.new)
        contestants.append(Contestant("llama.cpp", "torch", prepare, in_child=True))
    return Row(name, contestants, tokens, 0 if job.weights == "float32" else TOLERANCES["bfloat16"])


def _prompts(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(20, 20_000, (batch, length))


def _smollm2() -> Path:
    from huggingface_hub import hf_hub_download

    names = "config.json", "model.safetensors"
    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names]
    return Path(paths[0]).parent


def _ours(job: _Job) -> Callable[[], Any]:
    import flaxmodels as fm

    options = {"quantize": job.weights} if job.is_quantized else {"dtype": job.weights}
    model = fm.load(in_another_process(job.folder), **options)
    logits = model(_CHECKED, use_cache=True).logits if job.weights == "bfloat16" else None

    def call() -> Any:
        ids = model.generate(job.ids, max_new_tokens=job.new, eos_token_id=None)
        return ids if job.weights == "float32" else logits

    return call


def _theirs(job: _Job, device: str, compiled: bool) -> Callable[[], Any]:
    import torch
    from transformers import AutoModelForCausalLM, CompileConfig

    torch.set_grad_enabled(False)
    # transformers takes SDPA where the model allows it: not for Gemma 2, whose cap it lacks.
    folder = in_another_process(job.folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=job.weights).to(device)
    logits = model(torch.tensor(_CHECKED, device=device)).logits
    prompts = torch.tensor(job.ids, device=device)
    settings: dict[str, Any] = {"max_new_tokens": job.new, "eos_token_id": None, "pad_token_id": 0}
    if compiled:
        config = CompileConfig(mode="reduce-overhead" if device == "cuda" else "default")
        config._compile_all_devices = True
        settings |= {"cache_implementation": "static", "compile_config": config}

    def call() -> Any:
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
        assert ids.shape[1] == prompts.shape[1] + job.new
        return ids if job.weights == "float32" else logits

    return call
