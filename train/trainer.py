"""`train`: a run from its config to its export."""

import contextlib
import dataclasses
import logging
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from flaxmodels.configs.errors import UserError
from flaxmodels.configs.run import REQUIRED, RunConfig
from flaxmodels.configs.run_files import load_run_config, to_yaml
from flaxmodels.convert.staging import check_destination
from flaxmodels.loading.loaded_model import LoadedModel
from flaxmodels.loading.loader import load
from flaxmodels.train import checkpoints, cluster, prepare, start
from flaxmodels.train.checkpoints import Record, Saver
from flaxmodels.train.data.files import write_file
from flaxmodels.train.data.stream import Corpus
from flaxmodels.train.logs import Line, Logs
from flaxmodels.train.loop import Loop
from flaxmodels.train.objectives import MODEL_HEADS, make_objective
from flaxmodels.train.objectives.base import exported
from flaxmodels.train.run_folder import RunFolder
from flaxmodels.train.step import TrainState, TrainStep

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """Either `export` names the exported model, or `stopped_by` the signal that came first.

    `metrics` is the last line of metrics.jsonl, on host 0.
    """

    step: int
    metrics: Line
    export: str | None
    stopped_by: signal.Signals | None


def train(
    config: RunConfig | str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any] = ()
) -> TrainResult:
    """Starts or resumes the run in `out`, and exports it at its end. All hosts must call this.

    Args:
        config: a preset's name, a YAML file or a `RunConfig`.
        overrides: `key=value` texts, or a mapping from dotted keys to values.
    """
    config = load_run_config(config, overrides)
    unset = [key for key, value in config.flat().items() if value == REQUIRED]
    if unset := [key for key in unset if not (config.branch and key == "data.train")]:
        raise UserError(f"Set {' and '.join(unset)}, as in {unset[0]}=PATH.")
    cluster.join(config)
    run = RunFolder(config.out)
    with contextlib.ExitStack() as stack:
        cluster.on_primary(lambda: stack.enter_context(_opened(config, run)))
        if run.marker() is None:
            raise UserError(
                f"Host {jax.process_index()} cannot see {run.root}: hosts must share it."
            )
        with _explaining_device_errors(run):
            return _train(start.with_inherited_data(config, run), run, stack)


@contextlib.contextmanager
def _opened(config: RunConfig, run: RunFolder) -> Iterator[None]:
    """Holds the folder, with all that the other hosts read from it in place."""
    with run.claimed():
        config = start.with_inherited_data(config, run)
        check_destination(run.export, overwrite=True)
        if start.own_start(config, run) is None:
            if run.export.exists():
                raise UserError(f"{run.root} has an export but no checkpoint. Give a new out.")
            branch = start.branch_start(config)
            prepare.prepare(config, run, branch)
            if branch:
                start.warn_of_new_order(config, branch)
        yield


def _train(config: RunConfig, run: RunFolder, stack: contextlib.ExitStack) -> TrainResult:
    model, tokenizer = prepare.read_model(run)
    special, corpus = prepare.special_tokens(tokenizer), prepare.open_corpus(config, run, tokenizer)
    steps = config.total_steps(corpus.rows_per_epoch)
    end = config.last_step(steps)
    mesh = cluster.run_mesh(config, model)
    scheduled = dataclasses.replace(config, steps=steps, epochs=None)
    train_step = TrainStep(scheduled, mesh, make_objective(config, model, special))

    own = start.own_start(config, run)
    origin = own or start.branch_start(config)
    position = _position(config, corpus, origin, is_own=own is not None)
    if position.step > end:
        key = "stop_at" if end < steps else "steps" if config.steps else "epochs"
        raise UserError(f"{key} ends the run at step {end}, but it has reached {position.step}.")
    state = _first_state(train_step, origin)

    logs = None
    if cluster.is_primary():
        write_file(run.config, to_yaml(config).encode())
        logs = stack.enter_context(contextlib.closing(Logs(config, run, position.step)))
        _announce(train_step, corpus, origin, end)
    saver = stack.enter_context(contextlib.closing(Saver(run.checkpoints, config.checkpoint)))
    loop = Loop(train_step, corpus, special, run, saver, logs, state, position)
    if origin and not own:
        loop.save()  # The other run may delete the step that this one came from.
    stopped_by = loop.run_to(end) if position.step < end else None

    if not stopped_by:
        trained = LoadedModel(train_step.objective.model, exported(loop.state.params), tokenizer)
        trained.save(run.export, overwrite=True)
    export = None if stopped_by else os.fspath(run.export)
    return TrainResult(loop.position.step, logs.last if logs else {}, export, stopped_by)


def _position(
    config: RunConfig, corpus: Corpus, origin: start.Start | None, is_own: bool
) -> Record:
    if origin is None:
        return Record(0, 0, corpus.tokens, config.flat())
    if is_own and origin.record.tokens != corpus.tokens:
        raise UserError(
            f"data.train had {origin.record.tokens} tokens and now has {corpus.tokens}. Restore "
            "the stores, or branch from this run."
        )
    rows = origin.first_row(config.data.length)
    return Record(origin.record.step, rows, corpus.tokens, config.flat())


def _first_state(train_step: TrainStep, origin: start.Start | None) -> TrainState:
    config, objective = train_step.config, train_step.objective
    if origin:
        state = checkpoints.restore(origin.checkpoint, train_step.abstract_state)
        return dataclasses.replace(state, frozen=train_step.frozen())
    if not config.init:
        return train_step.init_state()
    head, mesh = MODEL_HEADS[config.objective.name], train_step.mesh
    options: dict[str, Any] = {"config": objective.model.config, "mesh": mesh, "seed": config.seed}
    return train_step.init_state(
        dict(load(config.init, head=head, dtype="float32", **options).params)
    )


def _announce(train_step: TrainStep, corpus: Corpus, origin: start.Start | None, end: int) -> None:
    config = train_step.config
    size = sum(leaf.size for leaf in jax.tree.leaves(train_step.abstract_state.params))
    axes = " × ".join(f"{count} {name}" for name, count in train_step.mesh.shape.items())
    epochs = end * config.batch_size / corpus.rows_per_epoch
    _logger.info(
        f"Training {size:,} parameters on {axes} ({jax.default_backend()}) to step {end:,}: "
        f"{epochs:.3g} epochs of {sum(corpus.tokens):,} tokens."
    )
    if origin:
        _logger.info(f"Going on from {origin.checkpoint}.")
    if config.data.holdout and not len(corpus.held_out):
        _logger.warning("There is no held-out loss: the data has too few rows for data.holdout.")


@contextlib.contextmanager
def _explaining_device_errors(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        if "RESOURCE_EXHAUSTED" in reason:
            raise UserError(
                f"The devices are out of memory ({reason}). Raise accumulation, or set remat."
            ) from error
        if jax.process_count() == 1:
            raise
        raise ConnectionError(
            f"A step failed, most likely since another host has gone ({reason}). "
            f"{checkpoints.way_back(run.checkpoints)}"
        ) from error
