"""The one training loop, for every objective."""

import contextlib
import dataclasses
import functools
import signal
from typing import Any

import jax
import numpy as np

from flaxmodels.configs.errors import UserError
from flaxmodels.train.checkpoints import Record, Saver, way_back
from flaxmodels.train.cluster import stop_requests
from flaxmodels.train.data.stream import Corpus, held_out_batches, training_batches
from flaxmodels.train.logs import Line, Logs
from flaxmodels.train.monitor import Monitor
from flaxmodels.train.objectives import SpecialTokens
from flaxmodels.train.run_folder import RunFolder
from flaxmodels.train.step import TrainState, TrainStep

# One bad batch is skipped. This many in a row are a run that has diverged.
_MOST_SKIPPED = 10


@dataclasses.dataclass
class Loop:
    """Holds the state at `position`, and moves both on."""

    train_step: TrainStep
    corpus: Corpus
    special: SpecialTokens
    run: RunFolder
    saver: Saver
    logs: Logs | None
    state: TrainState
    position: Record
    _skipped_in_a_row: int = 0

    def run_to(self, end: int) -> signal.Signals | None:
        """Trains and saves until step `end`, or until a signal, which it returns."""
        config, at = self.train_step.config, self.position
        update = self.train_step.lower().compile()
        data = self.corpus, self.train_step.objective, self.train_step.layout
        with (
            stop_requests() as stop_requested,
            training_batches(*data, at.rows, end - at.step) as batches,
            contextlib.closing(Monitor(self.train_step, self.logs, at.step, end)) as monitor,
        ):
            # Results are read a step late, so that the devices always have their next step.
            unread = None
            save_is_due = False
            for step in range(at.step + 1, end + 1):
                monitor.before(step)
                with monitor.waiting_for_data():
                    batch = next(batches)
                self.state, metrics = update(self.state, batch)
                rows = self.position.rows + config.batch_size
                self.position = dataclasses.replace(at, step=step, rows=rows)
                if unread:
                    self._read(monitor, *unread)
                unread = step, metrics

                stopped_by = stop_requested(step) if step < end else None
                evaluates = step % config.eval.every == 0 or step == end
                save_is_due |= bool(stopped_by) or step == end or self._is_saved(step)
                if evaluates or save_is_due:
                    self._read(monitor, step, metrics, evaluates and not stopped_by, step == end)
                    unread = None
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
        if self.logs:
            self.logs.upload()
        self.saver.save(self.state, self.position)

    def _is_saved(self, step: int) -> bool:
        config = self.train_step.config.checkpoint
        return any(every and step % every == 0 for every in (config.every, config.keep_every))

    def _read(
        self, monitor: Monitor, step: int, metrics: Any, evaluate: bool = False, last: bool = False
    ) -> None:
        finite = bool(metrics["finite"])
        self._skipped_in_a_row = 0 if finite else self._skipped_in_a_row + 1
        monitor.after(step, finite)
        held_out = {}
        if evaluate and len(self.corpus.held_out):
            with monitor.off_the_clock():
                held_out = self._held_out_losses(monitor)
        if held_out or last or step % self.train_step.config.log.every == 0:
            monitor.write(step, jax.device_get(metrics), held_out)
        if self._skipped_in_a_row == _MOST_SKIPPED:
            raise self._diverged(step)

    def _held_out_losses(self, monitor: Monitor) -> Line:
        step = self.train_step
        data = self.corpus, step.objective, step.layout
        with held_out_batches(*data, step.config.eval.batches) as batches:
            parts = [jax.device_get(step.evaluate(self.state, batch)) for batch in batches]
        sums, weights = jax.tree.map(lambda *terms: np.sum(terms, dtype=np.float64), *parts)
        baseline = {"unigram_loss": self._unigram_loss} if self.logs else {}
        return monitor.losses("eval_loss", sums, weights) | baseline

    @functools.cached_property
    def _unigram_loss(self) -> float:
        config, model = self.train_step.config, self.train_step.objective.model.config
        rows = config.eval.batches * config.batch_size
        return self.corpus.unigram_loss(rows, model.vocab_size, self.special.ids)

    def _diverged(self, step: int) -> UserError:
        self.saver.wait()
        return UserError(
            f"The loss or its gradient is not finite since step "
            f"{step - self._skipped_in_a_row + 1}, and no such step reached the weights. "
            f"{way_back(self.run.checkpoints)} To change a setting such as "
            "optimizer.learning_rate, branch from a kept step."
        )
