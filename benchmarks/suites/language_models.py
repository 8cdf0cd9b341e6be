"""A whole step of causal LM and of both distillations, beside transformers with fused AdamW.

The causal model and teacher is SmolLM2-135M, and the masked teacher has UltraBERT-150M's shape. The
students are random cuts of their teachers. The peer's teacher also reads only the rows that it
teaches, and its heads only the masked places.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import steps
from benchmarks.harness.files import written_once
from benchmarks.harness.rows import TOLERANCES, Call, Row, ours, peer
from benchmarks.harness.setting import by_device, device, usual_dtype
from benchmarks.inputs import models

Shape = tuple[int, int]

_TEACHERS = {"clm": models.smollm2, "mlm": models.ultrabert}
_MASK_ID = 1


def rows() -> Iterator[Row]:
    causal, masked = by_device((1, 500), (8, 2048)), by_device((5, 120), (20, 2048))
    for name, kind, shape, is_taught in [
        ("causal", "clm", causal, False),
        ("causal-distil", "clm", causal, True),
        ("masked-distil", "mlm", masked, True),
    ]:
        job = kind, shape, is_taught
        contestants = [
            ours(_ours, *job),
            peer("transformers-sdpa", _theirs, *job, False, warms_up=True),
            peer("transformers-sdpa-compiled", _theirs, *job, True, extra=is_taught),
        ]
        name, tolerance = f"{name}-{shape[0]}x{shape[1]}", TOLERANCES[usual_dtype()]
        yield Row(name, contestants, shape[0] * shape[1], tolerance=tolerance)


@written_once
def _student(folder: Path, kind: str) -> None:
    """Writes a student that is about half as wide as its teacher."""
    import flaxmodels as fm
    from flaxmodels.train import prune

    teacher = fm.load(_TEACHERS[kind]())
    shape = {key: getattr(teacher.config, key) // 2 for key in ("hidden_size", "intermediate_size")}
    if kind == "mlm":
        shape["num_attention_heads"] = teacher.config.num_attention_heads // 2
    prune(teacher, ranking="random", **shape).save(folder)


def _models(kind: str, is_taught: bool) -> tuple[str, str | None]:
    """Returns the folders of the model that is trained, and of its teacher if it has one."""
    whole = str(_TEACHERS[kind]())
    return (str(_student(kind)), whole) if is_taught else (whole, None)


def _batch(kind: str, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and their mask, which covers 50% of every fifth row and 5% of the others."""
    rng = np.random.default_rng(0)
    ratios = np.where(np.arange(shape[0]) % 5 == 4, 0.5, 0.05) * (kind == "mlm")
    is_masked = rng.random(shape).argsort() < (ratios[:, None] * shape[1]).astype(int)
    return rng.integers(3, models.VOCAB_SIZE, shape, np.int32), is_masked


def _ours(kind: str, shape: Shape, is_taught: bool) -> Call:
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
    settings |= {"batch_size": shape[0], "data.length": shape[1]}
    settings |= {"dtype": usual_dtype()}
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
    return steps.ours(step, step.init_state(dict(loaded.params)), batch)


def _theirs(kind: str, shape: Shape, is_taught: bool, compiled: bool) -> Call:
    import torch
    import transformers
    from torch.nn import functional

    auto = transformers.AutoModelForCausalLM if kind == "clm" else transformers.AutoModelForMaskedLM
    student, teacher = (
        source and auto.from_pretrained(source, dtype=dtype).to(device()).requires_grad_(is_trained)
        for source, dtype, is_trained in zip(
            _models(kind, is_taught), ("float32", usual_dtype()), (True, False), strict=True
        )
    )
    ids, is_masked = (torch.tensor(x, device=device()) for x in _batch(kind, shape))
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
        low = torch.arange(len(ids), device=device()) % 5 != 4
        hidden, high = student.model(inputs).last_hidden_state, is_masked & ~low[:, None]
        wanted = teacher.head(teacher.model(inputs[low]).last_hidden_state[is_masked[low]])
        taught = divergence(student.head(hidden[is_masked & ~high]), wanted)
        return 0.8 * taught + 0.2 * functional.cross_entropy(
            student.second(hidden[high]), ids[high]
        )

    if kind == "mlm":
        student.second = copy.deepcopy(student.head)
    loss = causal if kind == "clm" else masked
    if compiled:
        loss = steps.compiled(loss, student, *filter(None, [teacher]))
    return steps.TorchStep(student, loss)
