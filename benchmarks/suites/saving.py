"""A run's checkpoint, weights and AdamW's moments, beside `torch.save` and `torch.load`.

A save is awaited, although a run goes on while ours is written. Both sides read the weights back.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import steps
from benchmarks.harness.files import new_path, written_once
from benchmarks.harness.rows import Call, Row, ours, peer
from benchmarks.inputs import models
from benchmarks.suites import training

_FILE = "checkpoint.pt"
# One head, as the peer has.
_SETTINGS = {"batch_size": 1, "objective.mask_ratios": [0.15]}


def rows() -> Iterator[Row]:
    for size, small, megabytes in (("small", True, 78), ("150M", False, 2280)):
        for name, own, theirs in [
            ("save", _our_saving, _their_saving),
            ("resume", _our_resuming, _their_resuming),
        ]:
            contestants = [ours(own, small), peer("torch", theirs, small)]
            yield Row(f"{name}-{size}", contestants, megabytes, "MB", tolerance=0)


def _our_saving(small: bool) -> Callable[..., Call]:
    from etils import epath

    from flaxmodels.train.run import checkpoints

    step = training.our_step(_SETTINGS, small)
    state = training.our_state(step, small)

    def call(folder: Path | None = None) -> Call:
        saver = checkpoints.Saver(epath.Path(out := folder or new_path()), step.config.checkpoint)
        saver.save(state, checkpoints.CheckpointMetadata(1, 1, [], step.config.flat()))
        saver.close()
        return partial(_our_restored, step, out)

    return call


@written_once
def _our_checkpoint(folder: Path, small: bool) -> None:
    _our_saving(small)(folder)


def _our_resuming(small: bool) -> Call:
    return partial(_our_restored, training.our_step(_SETTINGS, small), _our_checkpoint(small))


def _our_restored(step: Any, folder: Path) -> Any:
    from etils import epath

    from flaxmodels.train.run import checkpoints

    state = checkpoints.restore(epath.Path(folder / "1"), step.abstract_state)
    return state.params["model"]["embed_tokens"]["embedding"][-1]


def _their_step(small: bool) -> steps.TorchStep:
    """Returns a PyTorch step that changes no weight, but gives the optimizer its moments."""
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_pretrained(models.ultrabert(small))
    return steps.TorchStep(model, lambda: sum(0 * each.sum() for each in model.parameters()))


def _their_saving(small: bool) -> Callable[..., Call]:
    step = _their_step(small)
    step()

    def call(folder: Path | None = None) -> Call:
        their_save(step, out := folder or new_path())
        return partial(_their_restored, step, out)

    return call


@written_once
def _their_checkpoint(folder: Path, small: bool) -> None:
    _their_saving(small)(folder)


def _their_resuming(small: bool) -> Call:
    return partial(_their_restored, _their_step(small), _their_checkpoint(small))


def _their_restored(step: steps.TorchStep, folder: Path) -> Any:
    step.optimizer.state.clear()
    their_resume(step, folder)
    return step.model.get_input_embeddings().weight[-1]


def their_save(step: steps.TorchStep, folder: Path) -> None:
    import torch

    folder.mkdir(exist_ok=True)
    torch.save([step.model.state_dict(), step.optimizer.state_dict()], folder / _FILE)


def their_resume(step: steps.TorchStep, folder: Path) -> None:
    import torch

    weights, moments = torch.load(folder / _FILE)
    step.model.load_state_dict(weights)
    step.optimizer.load_state_dict(moments)
