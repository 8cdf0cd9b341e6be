"""Where a run starts: from its own checkpoint, from another run's, or afresh."""

import dataclasses
import json
import logging
from collections.abc import Callable
from typing import Any

from etils import epath

from flaxmodels.configs.run import REQUIRED, RunConfig
from flaxmodels.errors import UserError
from flaxmodels.train.model_configs import split_branch
from flaxmodels.train.run.checkpoints import Record, kept_steps, read_record
from flaxmodels.train.run.folder import RunFolder

_logger = logging.getLogger(__name__)

# What a resumed run may change: its length, where and how it computes, and what it reports.
_FREE = {
    *("out", "steps", "epochs", "stop_at"),
    *("mesh", "accumulation", "remat", "unroll", "attention", "tpu", "distributed", "cluster"),
    *("checkpoint", "eval", "log", "lora.export"),
}
# What decides which arrays a state has, and so must hold in a branch too.
_STRUCTURE = {
    "objective.name",
    "objective.mask_ratios",
    "optimizer.name",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
}
_DATA_ORDER = {"seed", "data.train", "data.length", "data.holdout", "data.shuffle"}


@dataclasses.dataclass(frozen=True)
class Start:
    """A checkpoint, with the run that it belongs to."""

    run: RunFolder
    checkpoint: epath.Path
    record: Record

    def first_row(self, length: int) -> int:
        """The position in a stream whose rows have `length` tokens."""
        return self.record.rows * self.record.data().length // length


def with_inherited_data(config: RunConfig, run: RunFolder) -> RunConfig:
    """A branch that names no data goes on with that of the run it came from."""
    if not config.branch or config.data.train != REQUIRED:
        return config
    steps = kept_steps(run.checkpoints)
    origin = _start(run, steps[-1]) if steps else branch_start(config)
    assert origin is not None
    saved, own = origin.record.data(), config.data
    data = dataclasses.replace(
        saved,
        length=own.length,
        shuffle=own.shuffle,
        columns=own.columns or saved.columns,
        eval=own.eval or saved.eval,
    )
    return dataclasses.replace(config, data=data)


def own_start(config: RunConfig, run: RunFolder) -> Start | None:
    """The run's latest checkpoint, if it has one. A config that contradicts it is refused."""
    if not (steps := kept_steps(run.checkpoints)):
        return None
    start = _start(run, steps[-1])
    if changes := _changes(config, start.record, lambda key: not {key, key.split(".")[0]} & _FREE):
        raise UserError(
            f"The run in {run.root} has other settings: {changes}. Keep its own to resume it, or "
            f"give a new out, with branch={run.root} to go on from it."
        )
    return start


def branch_start(config: RunConfig) -> Start | None:
    """The checkpoint that `branch` names: RUN for its latest, or RUN/checkpoints/STEP."""
    if not config.branch:
        return None
    root, step = split_branch(config.branch)
    run = RunFolder(root)
    if not run.root.is_dir() or run.marker() is None:
        raise UserError(f"branch={config.branch} is neither a run nor RUN/checkpoints/STEP.")
    steps = kept_steps(run.checkpoints)
    if not steps or step not in (None, *steps):
        raise UserError(f"branch={config.branch} is not among the run's kept steps: {steps}.")
    start = _start(run, steps[-1] if step is None else step)
    if changes := _changes(config, start.record, _STRUCTURE.__contains__):
        raise UserError(f"A branch cannot change {changes}. Use init to take the weights alone.")
    return start


def warn_of_new_order(config: RunConfig, branch: Start) -> None:
    if changes := _changes(config, branch.record, _DATA_ORDER.__contains__):
        _logger.warning("With %s the rows come in a new order, so some text may recur.", changes)


def _start(run: RunFolder, step: int) -> Start:
    checkpoint = run.checkpoints / str(step)
    return Start(run, checkpoint, read_record(checkpoint))


def _changes(config: RunConfig, record: Record, matters: Callable[[str], bool]) -> str:
    def as_json(settings: dict[str, Any]) -> dict[str, str]:
        return {key: json.dumps(value, sort_keys=True) for key, value in settings.items()}

    # A key that an earlier release lacked had today's default.
    now, saved = as_json(config.flat()), as_json(RunConfig(steps=1).flat() | record.settings)
    return ", ".join(
        f"{key} (saved {saved.get(key, 'unset')}, now {now.get(key, 'unset')})"
        for key in sorted(now | saved)
        if matters(key) and now.get(key) != saved.get(key)
    )
