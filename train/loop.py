"""The one training loop, for every objective."""

import contextlib
import dataclasses
import logging
import math
import signal

import jax

from flaxmodels.errors import UserError
from flaxmodels.train.cluster import as_on_primary, stop_requests
from flaxmodels.train.objectives.base import Batch
from flaxmodels.train.run.best import Best
from flaxmodels.train.run.checkpoints import CheckpointMetadata, Saver, way_back
from flaxmodels.train.run.feeds import Feed
from flaxmodels.train.run.folder import RunFolder
from flaxmodels.train.run.logs import Line, Logs
from flaxmodels.train.run.monitor import Monitor
from flaxmodels.train.step import Metrics, TrainState, TrainStep

_logger = logging.getLogger(__name__)

# One bad batch is skipped. This many in a row are a run that has diverged.
_MOST_SKIPPED = 10


@dataclasses.dataclass
class Loop:
    """Holds the state at `position`, and moves both on."""

    train_step: TrainStep
    feed: Feed
    run: RunFolder
    saver: Saver
    logs: Logs | None
    state: TrainState
    position: CheckpointMetadata
    best: Best | None
    _skipped_in_a_row: int = 0
    _updates: dict[tuple[int, ...], jax.stages.Compiled] = dataclasses.field(default_factory=dict)

    def run_to(self, end: int) -> signal.Signals | None:
        """Trains and saves until step `end`, or until a signal, which it returns."""
        config, at = self.train_step.config, self.position
        watched = self.train_step, self.logs, at.step, end, self.feed.text_length
        with (
            stop_requests() as stop_requested,
            self.feed.batches(at.rows, end - at.step) as batches,
            contextlib.closing(Monitor(*watched)) as monitor,
        ):
            # Results are read a step late, so that the devices always have their next step.
            unread = None
            save_is_due = False
            for step in range(at.step + 1, end + 1):
                with monitor.waiting_for_data():
                    batch = next(batches)
                update = self._compiled(monitor, batch)
                monitor.before(step)
                self.state, metrics = update(self.state, batch)
                rows = self.position.rows + config.batch_size
                self.position = dataclasses.replace(at, step=step, rows=rows)
                if unread:
                    self._read(monitor, *unread)
                unread = step, metrics

                stopped_by = stop_requested(step) if step < end else None
                # A signal leaves little time, but must not change which step is the best.
                evaluates = self._competes(step) or step == end
                evaluates &= not stopped_by or self.best is not None
                save_is_due |= bool(stopped_by) or step == end or self._is_saved(step)
                if evaluates or save_is_due:
                    self._read(monitor, step, metrics, evaluates, step == end)
                    unread = None
                if self.best and not self._skipped_in_a_row:
                    save_is_due |= self.best.consider([self.position])
                # Weights under which the loss is not finite must not push out a good checkpoint.
                if save_is_due and not self._skipped_in_a_row:
                    self.save()
                    save_is_due = False
                if stopped_by:
                    break
                self.saver.check()
            self.saver.wait()
        if save_is_due:
            raise self._diverged(self.position.step)
        return stopped_by

    def save(self) -> None:
        """Starts to save the state at `position`, and uploads the logs that lead up to it."""
        if self.logs:
            self.logs.upload()
        best = self.best and self.best.metadata
        self.saver.save(self.state, self.position, best.step if best else None)

    def _compiled(self, monitor: Monitor, batch: Batch) -> jax.stages.Compiled:
        if (shape := batch["input_ids"].shape) not in self._updates:
            if self.logs and not self._updates:
                _logger.info("Compiling the step.")
            jax.block_until_ready(self.state)
            with monitor.off_the_clock(recurs=False):
                self._updates[shape] = self.train_step.lower(batch=batch).compile()
        return self._updates[shape]

    def _competes(self, step: int) -> bool:
        """Whether the run evaluates at this step wherever it is stopped."""
        config = self.train_step.config
        steps_per_epoch = -(-self.feed.rows_per_epoch // config.batch_size)
        period = steps_per_epoch if config.eval.every == "epoch" else config.eval.every
        return step % period == 0 or step == self.train_step.steps

    def _is_saved(self, step: int) -> bool:
        config = self.train_step.config.checkpoint
        return any(every and step % every == 0 for every in (config.every, config.keep_every))

    def _read(
        self,
        monitor: Monitor,
        step: int,
        metrics: Metrics,
        evaluate: bool = False,
        last: bool = False,
    ) -> None:
        finite = bool(metrics["finite"])
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        monitor.after(step, finite, metrics["counts"])
        held_out = {}
        if evaluate and self.feed.has_held_out:
            with monitor.off_the_clock():
                held_out = self._evaluate(monitor)
        if held_out or last or step % self.train_step.config.log.every == 0:
            monitor.write(step, jax.device_get(metrics), held_out)
        if self._skipped_in_a_row == _MOST_SKIPPED:
            raise self._diverged(step)

    def _evaluate(self, monitor: Monitor) -> Line:
        sums, weights, others = self.feed.evaluate(
            lambda batch: jax.device_get(self.train_step.evaluate(self.state, batch))
        )
        line = monitor.losses(sums, weights, "eval_") | others
        if self.best and self._competes(self.position.step):
            # All hosts must take the same step for the best, whatever their libraries round.
            measures = {name: float(x) for name, x in line.items() if name.startswith("eval_")}
            finite = {name: x for name, x in as_on_primary(measures).items() if math.isfinite(x)}
            self.position = dataclasses.replace(self.position, held_out=finite)
            if self.best.measure not in line:
                self.save()
                raise self.best.unknown(line)
        return line

    def _diverged(self, step: int) -> UserError:
        self.saver.wait()
        return UserError(
            f"The loss or its gradient is not finite since step "
            f"{step - self._skipped_in_a_row + 1}, and no such step reached the weights. "
            f"{way_back(self.run.checkpoints)} To change a setting such as "
            "optimizer.learning_rate, branch from a kept step."
        )
