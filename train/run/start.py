"""Where a run starts: from its own checkpoint, from another run's, or afresh."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath

from flaxmodels.configs.run import REQUIRED, ObjectiveConfig, RunConfig
from flaxmodels.errors import UserError
from flaxmodels.io.layout import kept_steps
from flaxmodels.train.frozen import read_weights
from flaxmodels.train.model_configs import split_branch
from flaxmodels.train.objectives.base import BASE
from flaxmodels.train.run.checkpoints import CheckpointMetadata, checksum, read_metadata, restore
from flaxmodels.train.run.feeds import Feed
from flaxmodels.train.run.folder import RunFolder
from flaxmodels.train.step import TrainState, TrainStep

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


class Checkpoint(NamedTuple):
    """A saved step, with the run that it belongs to."""

    run: RunFolder
    path: epath.Path
    metadata: CheckpointMetadata

    def first_row(self, length: int) -> int:
        """Returns the step's position in a stream whose rows have `length` tokens."""
        return self.metadata.rows * self.metadata.data().length // length


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a run begins.

    Attributes:
        config: the run's settings, with the data that a branch inherits.
        origin: the checkpoint to go on from, unless the run begins at step 0.
        resumes: whether that checkpoint is the run's own, and not the one that `branch` names.
    """

    config: RunConfig
    origin: Checkpoint | None = None
    resumes: bool = False

    @property
    def step(self) -> int:
        """Counts the steps that lie behind the run."""
        return self.origin.metadata.step if self.origin else 0

    @property
    def init(self) -> str | None:
        """Names the first weights of the run, or of the run that it branched from."""
        return self.origin.metadata.init if self.origin else self.config.init

    @property
    def model_source(self) -> str | None:
        """Names where the model's config and tokenizer come from, unless the model is new."""
        return os.fspath(self.origin.run.model) if self.origin else self.config.init

    @property
    def commits(self) -> dict[str, str]:
        """Maps each frozen model on the hub to the commit that the run has used so far."""
        return self.origin.metadata.commits if self.origin else {}

    def last_step(self, steps: int) -> int:
        """Returns the step at which the run ends, if its schedule has `steps`."""
        if self.step > (end := self.config.last_step(steps)):
            key = "stop_at" if end < steps else "steps" if self.config.steps else "epochs"
            raise UserError(f"{key} ends the run at step {end}, but it has reached {self.step}.")
        return end

    def state(self, train_step: TrainStep) -> TrainState:
        """Restores, loads or draws the first state for `train_step`."""
        if self.origin:
            state = restore(self.origin.path, train_step.abstract_state)
            return dataclasses.replace(state, frozen=train_step.frozen())
        if not self.init:
            return train_step.init_state()
        model, mesh = train_step.objective.model, train_step.mesh
        return train_step.init_state(read_weights(self.init, model, mesh, self.config.seed))

    def first_row(self, feed: Feed) -> int:
        """Returns the first row to take from `feed`. A resumed run's data must be as it was."""
        if not self.origin:
            return 0
        saved, cure = self.origin.metadata, "or branch from this run"
        if self.resumes and saved.digest != feed.digest:
            raise UserError(
                "The files of data.train or data.eval have changed since the run began. Restore "
                f"them, {cure}."
            )
        if self.resumes and not feed.digest and saved.tokens != feed.tokens:
            raise UserError(
                f"data.train had {saved.tokens} tokens and now has {feed.tokens}. Restore the "
                f"stores, {cure}."
            )
        return saved.rows if feed.digest else self.origin.first_row(self.config.data.length)

    def position(
        self, train_step: TrainStep, feed: Feed, state: TrainState, first_row: int
    ) -> CheckpointMetadata:
        """Describes the first `state` as a checkpoint would. Frozen weights must be unchanged."""
        models = train_step.frozen_models
        frozen = {name: int(checksum(weights)) for name, weights in state.frozen.items()}
        for name, model in models.items():
            # A branch may take another teacher, but its weights belong to their base.
            must_match = self.resumes or name == BASE
            if self.origin and must_match and self.origin.metadata.frozen.get(name) != frozen[name]:
                raise model.changed(name)
        return CheckpointMetadata(
            step=self.step,
            rows=first_row,
            tokens=feed.tokens,
            settings=self.config.flat(),
            digest=feed.digest,
            init=self.init,
            frozen=frozen,
            commits={each.source: each.commit for each in models.values() if each.commit},
        )

    def warn_of_new_order(self) -> None:
        """Logs a warning if a branch will take its rows in another order than its origin."""
        if self.origin and (
            changes := _changes(self.config, self.origin, _DATA_ORDER.__contains__)
        ):
            _logger.warning(
                "With %s the rows come in a new order, so some text may recur.", changes
            )


def find_start(config: RunConfig, run: RunFolder) -> Start:
    """Finds the latest checkpoint in `run`, or else `branch`'s. `config` must not contradict it."""
    steps = kept_steps(run.checkpoints)
    origin = _checkpoint(run, steps[-1]) if steps else branch_checkpoint(config)
    if origin is None:
        return Start(config)
    if config.branch and config.data.train == REQUIRED:
        saved, own = origin.metadata.data(), config.data
        data = dataclasses.replace(
            saved,
            length=own.length,
            shuffle=own.shuffle,
            columns=own.columns or saved.columns,
            eval=own.eval or saved.eval,
        )
        config = dataclasses.replace(config, data=data)
    if steps and (changes := _changes(config, origin, _is_fixed)):
        raise UserError(
            f"The run in {run.root} has other settings: {changes}. Keep its own to resume it, or "
            f"give a new out, with branch={run.root} to go on from it."
        )
    return Start(config, origin, resumes=bool(steps))


def branch_checkpoint(config: RunConfig) -> Checkpoint | None:
    """Returns what `config.branch` names: RUN for its latest step, or RUN/checkpoints/STEP."""
    if not config.branch:
        return None
    root, step = split_branch(config.branch)
    run = RunFolder(root)
    if not run.root.is_dir() or run.marker() is None:
        raise UserError(f"branch={config.branch} is neither a run nor RUN/checkpoints/STEP.")
    steps = kept_steps(run.checkpoints)
    if not steps or step not in (None, *steps):
        raise UserError(f"branch={config.branch} is not among the run's kept steps: {steps}.")
    origin = _checkpoint(run, steps[-1] if step is None else step)
    if changes := _changes(config, origin, _STRUCTURE.__contains__):
        raise UserError(f"A branch cannot change {changes}. Use init to take the weights alone.")
    return origin


def _checkpoint(run: RunFolder, step: int) -> Checkpoint:
    path = run.checkpoints / str(step)
    return Checkpoint(run, path, read_metadata(path))


def _is_fixed(key: str) -> bool:
    return not {key, key.split(".")[0]} & _FREE


def _changes(config: RunConfig, origin: Checkpoint, matters: Callable[[str], bool]) -> str:
    def as_json(settings: dict[str, Any]) -> dict[str, str]:
        return {key: json.dumps(value, sort_keys=True) for key, value in settings.items()}

    # A key that has been added since the save had its default.
    defaults = RunConfig(steps=1, objective=ObjectiveConfig(config.objective.name)).flat()
    now, saved = as_json(config.flat()), as_json(defaults | origin.metadata.settings)
    return ", ".join(
        f"{key} (saved {saved.get(key, 'unset')}, now {now.get(key, 'unset')})"
        for key in sorted(now | saved)
        if matters(key) and now.get(key) != saved.get(key)
    )
