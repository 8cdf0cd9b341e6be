"""`train`: a run from its config to its export."""

import contextlib
import dataclasses
import logging
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from flaxmodels.configs.run import REQUIRED, RunConfig
from flaxmodels.configs.run_files import load_run_config, to_yaml
from flaxmodels.errors import UserError
from flaxmodels.io.folders import open_folder
from flaxmodels.io.writing import check_destination, write_file
from flaxmodels.loading.loader import usage_files
from flaxmodels.ops import trust
from flaxmodels.train import cluster
from flaxmodels.train.data.layout import BatchLayout
from flaxmodels.train.frozen import read_weights
from flaxmodels.train.loop import Loop
from flaxmodels.train.objectives import (
    Objective,
    SpecialTokens,
    TextObjective,
    make_objective,
    objective_class,
)
from flaxmodels.train.objectives.base import BASE
from flaxmodels.train.run import checkpoints, prepare, start
from flaxmodels.train.run.best import Best
from flaxmodels.train.run.checkpoints import Record, Saver
from flaxmodels.train.run.export import export
from flaxmodels.train.run.feeds import Feed, RecordFeed, TextFeed
from flaxmodels.train.run.folder import RunFolder
from flaxmodels.train.run.logs import Line, Logs, wandb_module
from flaxmodels.train.step import TrainState, TrainStep

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """Either `export` names the exported model, or `stopped_by` the signal that came first.

    `metrics` is the last line of metrics.jsonl, on host 0. `best` has the `step` that was
    exported and its held-out measures, if those chose it.
    """

    step: int
    metrics: Line
    export: str | None
    stopped_by: signal.Signals | None
    best: Line | None = None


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
    objective_class(config)  # A typo need not wait for the other hosts.
    cluster.join(config)
    if jax.process_count() > 1 and (config.attention, config.dtype) == ("auto", "bfloat16"):
        # Later, host 0 may trace a model while the others wait for it.
        trust.agree_with_other_hosts()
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
    wandb_module(config)
    with run.claimed() as discard:
        others_read = False
        try:
            _prepare(start.with_inherited_data(config, run), run)
            others_read = jax.process_count() > 1
            yield
        except UserError:
            if not others_read:
                discard()
            raise


def _prepare(config: RunConfig, run: RunFolder) -> None:
    check_destination(run.export, overwrite=True)
    if start.own_start(config, run):
        return
    if run.export.exists():
        raise UserError(f"{run.root} has an export but no checkpoint. Give a new out.")
    branch = start.branch_start(config)
    prepare.prepare(config, run, branch)
    if branch:
        start.warn_of_new_order(config, branch)


def _train(config: RunConfig, run: RunFolder, stack: contextlib.ExitStack) -> TrainResult:
    own = start.own_start(config, run)
    origin = own or start.branch_start(config)
    init = origin.record.init if origin else config.init
    train_step, feed = step_and_feed(dataclasses.replace(config, init=init, branch=None), run)
    steps = train_step.steps
    end = config.last_step(steps)

    position = Record(0, 0, feed.tokens, config.flat(), digest=feed.digest, init=init)
    if origin:
        position = _going_on(position, origin, config, is_own=own is not None)
    if position.step > end:
        key = "stop_at" if end < steps else "steps" if config.steps else "epochs"
        raise UserError(f"{key} ends the run at step {end}, but it has reached {position.step}.")
    best = _best_so_far(config, run, train_step.objective, feed)
    commits = _pin_frozen(train_step, origin)
    state = first_state(train_step, origin)
    frozen = _frozen_checksums(train_step, state, origin, is_own=own is not None)
    position = dataclasses.replace(position, frozen=frozen, commits=commits)

    logs = None
    if cluster.is_primary():
        write_file(run.config, to_yaml(config).encode())
        logs = stack.enter_context(contextlib.closing(Logs(config, run, position.step)))
        _announce(train_step, feed, origin, end)
    saver = stack.enter_context(contextlib.closing(Saver(run.checkpoints, config.checkpoint)))
    loop = Loop(train_step, feed, run, saver, logs, state, position, best)
    del state
    if origin and not own:
        loop.save()  # The other run may delete the step that this one came from.
    stopped_by = loop.run_to(end) if position.step < end else None
    result = TrainResult(loop.position.step, logs.last if logs else {}, None, stopped_by)
    if stopped_by:
        return result

    chosen = best.record if best and best.record else loop.position
    params = loop.state.params
    del loop  # Only the weights are exported, and the best step's need room.
    if chosen.step != result.step:
        del params
        checkpoint = run.checkpoints / str(chosen.step)
        params = checkpoints.restore(checkpoint, train_step.abstract_state).params
    export(train_step, params, run, position)
    measures = {"step": chosen.step, **chosen.held_out} if best and best.record else None
    return dataclasses.replace(result, export=os.fspath(run.export), best=measures)


def step_and_feed(config: RunConfig, run: RunFolder) -> tuple[TrainStep, Feed]:
    """Those of a prepared run. The step's config counts in steps."""
    (model, tokenizer), files = prepare.read_model(run), usage_files(open_folder(run.model))
    mesh = cluster.run_mesh(config, model)
    layout = BatchLayout(config.batch_size, config.accumulation, mesh)
    on_text = issubclass(objective_class(config), TextObjective)
    special = prepare.special_tokens(tokenizer) if on_text else SpecialTokens()
    objective: Any = make_objective(config, model, special, files)
    if config.objective.teacher and (taught_as := run.teachers_config()):
        objective.teacher = objective.teacher.with_config(taught_as)
    feed: Feed
    if on_text:
        corpus = prepare.open_corpus(config, run, tokenizer)
        feed = TextFeed(config, corpus, objective, layout, special)
        largest = None
    else:
        feed = RecordFeed(config, objective, layout, tokenizer)
        largest = feed.training.largest()
    config = dataclasses.replace(config, steps=config.total_steps(feed.rows_per_epoch), epochs=None)
    return TrainStep(config, mesh, objective, largest), feed


def _going_on(fresh: Record, origin: start.Start, config: RunConfig, is_own: bool) -> Record:
    saved = origin.record
    if is_own and saved.digest != fresh.digest:
        raise UserError(
            "The files of data.train or data.eval have changed since the run began. Restore them, "
            "or branch from this run."
        )
    if is_own and not fresh.digest and saved.tokens != fresh.tokens:
        raise UserError(
            f"data.train had {saved.tokens} tokens and now has {fresh.tokens}. Restore the stores, "
            "or branch from this run."
        )
    rows = saved.rows if fresh.digest else origin.first_row(config.data.length)
    return dataclasses.replace(fresh, step=saved.step, rows=rows)


def _best_so_far(
    config: RunConfig, run: RunFolder, objective: Objective, feed: Feed
) -> Best | None:
    name = {"auto": objective.best, "last": None}.get(config.eval.best, config.eval.best)
    if name and not feed.has_held_out and config.eval.best != "auto":
        raise UserError(f"eval.best={name} needs data.eval, or enough data for data.holdout.")
    if not name or not feed.has_held_out:
        return None
    best = Best(f"eval_{name.removeprefix('eval_')}")
    steps = checkpoints.kept_steps(run.checkpoints)
    best.consider(checkpoints.read_record(run.checkpoints / str(step)) for step in steps)
    return best


def first_state(train_step: TrainStep, origin: start.Start | None) -> TrainState:
    config = train_step.config
    if origin:
        state = checkpoints.restore(origin.checkpoint, train_step.abstract_state)
        return dataclasses.replace(state, frozen=train_step.frozen())
    if not config.init:
        return train_step.init_state()
    model, mesh = train_step.objective.model, train_step.mesh
    return train_step.init_state(read_weights(config.init, model, mesh, config.seed))


def _pin_frozen(train_step: TrainStep, origin: start.Start | None) -> dict[str, str]:
    models, commits = train_step.frozen_models, origin.record.commits if origin else {}
    models |= {name: each.pinned(commits) for name, each in models.items()}
    return {each.source: each.commit for each in models.values() if each.commit}


def _frozen_checksums(
    train_step: TrainStep, state: TrainState, origin: start.Start | None, is_own: bool
) -> dict[str, int]:
    found = {name: int(checkpoints.checksum(weights)) for name, weights in state.frozen.items()}
    for name, frozen in train_step.frozen_models.items():
        # A branch may take another teacher, but its weights belong to their base.
        if origin and (is_own or name == BASE) and origin.record.frozen.get(name) != found[name]:
            raise frozen.changed(name)
    return found


def _announce(train_step: TrainStep, feed: Feed, origin: start.Start | None, end: int) -> None:
    config = train_step.config
    size = sum(leaf.size for leaf in jax.tree.leaves(train_step.abstract_state.params))
    axes = " × ".join(f"{count} {name}" for name, count in train_step.mesh.shape.items())
    epochs = end * config.batch_size / feed.rows_per_epoch
    _logger.info(
        f"Training {size:,} parameters on {axes} ({jax.default_backend()}) to step {end:,}: "
        f"{epochs:.3g} epochs of {sum(feed.tokens):,} tokens."
    )
    _logger.info(
        f"The layers run with remat={config.remat} and unroll={str(config.unroll).lower()}."
    )
    if origin:
        _logger.info(f"Going on from {origin.checkpoint}.")
    if config.data.holdout and not feed.has_held_out:
        _logger.warning("There is no held-out loss: the data has too few rows for data.holdout.")


@contextlib.contextmanager
def _explaining_device_errors(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        if "RESOURCE_EXHAUSTED" in reason:
            raise UserError(
                f"The devices are out of memory ({reason}). Raise accumulation, or set remat=full "
                "and unroll=false."
            ) from error
        if jax.process_count() == 1:
            raise
        raise ConnectionError(
            f"A step failed, most likely since another host has gone ({reason}). "
            f"{checkpoints.way_back(run.checkpoints)}"
        ) from error
