"""A whole step of causal LM and of both distillations, beside transformers with fused AdamW.

The causal model and teacher is SmolLM2-135M, and the masked teacher has UltraBERT-150M's shape. The
students are random cuts of their teachers. The peer's teacher also reads only the rows that it
teaches, and its heads only the masked places. The first losses must agree.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint import VOCAB_SIZE, ultrabert_150m, written_once
from benchmarks.objectives import DTYPES, SMOLLM2, Call, torch_step
from benchmarks.rows import TOLERANCES, Contestant, Row, our_attention

Shape = tuple[int, int]

_CAUSAL_SHAPES = {"cpu": (1, 512), "cuda": (8, 2048)}
_MASKED_SHAPES = {"cpu": (5, 128), "cuda": (20, 2048)}
_STUDENTS = {
    "clm": {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6},
    "mlm": {"hidden_size": 384, "intermediate_size": 512, "num_attention_heads": 3},
}
_MASK_ID = 1


def rows(device: str) -> Iterator[Row]:
    def row(name: str, kind: str, shape: Shape, is_taught: bool) -> Row:
        job = device, kind, shape, is_taught
        contestants = [
            Contestant("flaxmodels", "jax", partial(_ours, *job), ours=True),
            Contestant("transformers-sdpa", "torch", partial(_theirs, *job, False)),
            Contestant("transformers-sdpa-compiled", "torch", partial(_theirs, *job, True)),
        ]
        name = f"{name}-{shape[0]}x{shape[1]}"
        return Row(name, contestants, shape[0] * shape[1], TOLERANCES[DTYPES[device]])

    yield row("causal", "clm", _CAUSAL_SHAPES[device], False)
    yield row("causal-distil", "clm", _CAUSAL_SHAPES[device], True)
    yield row("masked-distil", "mlm", _MASKED_SHAPES[device], True)


def _models(kind: str, is_taught: bool) -> tuple[str, str | None]:
    """The model that is trained, and any teacher."""
    whole = SMOLLM2 if kind == "clm" else str(ultrabert_150m())

    def write(folder: Path) -> None:
        from flaxmodels.train import prune

        prune(whole, ranking="random", **_STUDENTS[kind]).save(folder)  # type: ignore[arg-type]

    return (str(written_once(f"student-{kind}", write)), whole) if is_taught else (whole, None)


def _batch(kind: str, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and where they are masked: at 50% in every fifth row, and at 5% in the others."""
    rng = np.random.default_rng(0)
    ratios = np.where(np.arange(shape[0]) % 5 == 4, 0.5, 0.05) * (kind == "mlm")
    is_masked = rng.random(shape).argsort() < (ratios[:, None] * shape[1]).astype(int)
    return rng.integers(3, VOCAB_SIZE, shape, np.int32), is_masked


def _ours(device: str, kind: str, shape: Shape, is_taught: bool) -> Call:
    import jax

    import flaxmodels as fm
    from flaxmodels.configs.run import RunConfig
    from flaxmodels.configs.run_files import load_run_config
    from flaxmodels.sharding import make_mesh
    from flaxmodels.train import TrainStep
    from flaxmodels.train.data.rows import Row
    from flaxmodels.train.objectives import SpecialTokens, make_objective
    from flaxmodels.train.objectives.masked_lm import MaskedRow

    student, teacher = _models(kind, is_taught)
    settings = {"objective": {"name": kind, "teacher": teacher}, "optimizer.learning_rate": 1e-8}
    settings |= {"batch_size": shape[0], "data.length": shape[1], "unroll": device == "cuda"}
    settings |= {"dtype": DTYPES[device], "attention": our_attention()}
    config, loaded = load_run_config(RunConfig(steps=10**6), settings), fm.load(student)
    objective: Any = make_objective(config, loaded.config, SpecialTokens(mask_id=_MASK_ID))
    step = TrainStep(config, make_mesh(devices=jax.devices()[:1]), objective)

    def example(index: int, ids: np.ndarray, is_masked: np.ndarray) -> Any:
        row = Row(np.where(is_masked, _MASK_ID, ids), np.ones_like(ids))
        if kind == "clm":
            return objective.example(row, index, None)
        term = "mask_50" if index % 5 == 4 else "mask_5"
        return MaskedRow(row, term, np.flatnonzero(is_masked), ids[is_masked])

    examples = list(map(example, range(shape[0]), *_batch(kind, shape)))
    batch = step.layout.assemble(examples, objective.collate)
    state = step.init_state(dict(loaded.params))

    def call() -> Any:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return call


def _theirs(device: str, kind: str, shape: Shape, is_taught: bool, compiled: bool) -> Call:
    import torch
    import transformers
    from torch.nn import functional

    auto = transformers.AutoModelForCausalLM if kind == "clm" else transformers.AutoModelForMaskedLM
    student, teacher = (
        source and auto.from_pretrained(source, dtype=dtype).to(device).requires_grad_(is_trained)
        for source, dtype, is_trained in zip(
            _models(kind, is_taught), ("float32", DTYPES[device]), (True, False), strict=True
        )
    )
    ids, is_masked = (torch.tensor(x, device=device) for x in _batch(kind, shape))
    ids = ids.long()

    def divergence(own: Any, wanted: Any) -> Any:
        own, wanted = (x.flatten(0, -2).float().log_softmax(-1) for x in (own, wanted))
        return functional.kl_div(own, wanted, reduction="batchmean", log_target=True)

    def causal() -> Any:
        if not teacher:
            return student(ids, labels=ids, use_cache=False).loss
        return divergence(*(m(ids[:, :-1], use_cache=False).logits for m in (student, teacher)))

    def masked() -> Any:
        inputs = ids.masked_fill(is_masked, _MASK_ID)
        low = torch.arange(len(ids), device=device) % 5 != 4
        hidden, high = student.model(inputs).last_hidden_state, is_masked & ~low[:, None]
        wanted = teacher.head(teacher.model(inputs[low]).last_hidden_state[is_masked[low]])
        taught = divergence(student.head(hidden[is_masked & ~high]), wanted)
        return 0.8 * taught + 0.2 * functional.cross_entropy(
            student.second(hidden[high]), ids[high]
        )

    if kind == "mlm":
        student.second = copy.deepcopy(student.head)
    loss: Callable[[], Any] = causal if kind == "clm" else masked
    return torch_step(device, student, torch.compile(loss) if compiled else loss)
