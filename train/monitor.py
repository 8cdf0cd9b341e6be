"""Turns each step's results into lines of metrics, a progress bar and a profile."""

import contextlib
import datetime
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
from rich import console, progress

from flaxmodels.train.chips import peak_flops
from flaxmodels.train.logs import Line, Logs
from flaxmodels.train.step import TrainStep

_logger = logging.getLogger(__name__)

_REPORT_SECONDS = 15


class Monitor:
    """Rates cover the time since the last line, less that of evaluation.

    Only host 0 has `logs`; on the others nothing is written or shown.
    """

    def __init__(self, train_step: TrainStep, logs: Logs | None, step: int, end: int) -> None:
        config, mesh = train_step.config, train_step.mesh
        self._logs, self._end, self._profile = logs, end, config.log.profile
        self._objective = train_step.objective
        self._batch_tokens = config.batch_size * config.data.length
        self._token_flops = self._objective.flops_per_token(config.data.length)
        peak = config.log.peak_flops or peak_flops(jax.devices()[0].device_kind)
        self._peak_flops = peak and peak * mesh.size
        self._first = self._since = step, time.monotonic()
        self._reported_at = -math.inf
        self._waited = 0.0
        self._unread_waits: list[float] = []
        self._skipped = 0
        self._is_tracing = False

        screen = console.Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            console=screen,
            disable=logs is None or not screen.is_terminal,
            transient=True,
        )
        self._task = self._bar.add_task("", total=end, completed=step)
        if not self._bar.disable:
            self._bar.start()

    def close(self) -> None:
        self._stop_trace()
        if not self._bar.disable:
            self._bar.stop()

    @contextlib.contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._unread_waits.append(time.monotonic() - start)

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._since = self._since[0], self._since[1] + time.monotonic() - start

    def before(self, step: int) -> None:
        if self._logs and self._profile and step == self._profile[0]:
            jax.profiler.start_trace(self._logs.tensorboard)
            self._is_tracing = True

    def after(self, step: int, finite: bool) -> None:
        self._bar.update(self._task, completed=step)
        self._waited += self._unread_waits.pop(0)
        self._skipped += not finite
        if self._profile and step == self._profile[1]:
            self._stop_trace()
        if self._logs and not finite:
            _logger.warning("Step %d is skipped: its loss or gradient is not finite.", step)

    def losses(self, name: str, sums: dict[str, Any], weights: dict[str, Any]) -> Line:
        """The total as `name`, and each term's mean beside it."""
        terms = {
            f"{name}_{term}": sums[term] / weight if weight else math.nan
            for term, weight in weights.items()
        }
        return {name: self._objective.total(sums, weights), **terms}

    def write(self, step: int, metrics: dict[str, Any], held_out: Line) -> None:
        if self._logs is None:
            return
        now = time.monotonic()
        seconds = now - self._since[1]
        speed = (step - self._since[0]) * self._batch_tokens / seconds
        flops = speed * self._token_flops
        values = {
            **self.losses("loss", metrics["sums"], metrics["weights"]),
            **held_out,
            "gradient_norm": metrics["gradient_norm"],
            "learning_rate": metrics["learning_rate"],
            "tokens_per_second": speed,
            "flops_per_second": flops,
            "mfu": flops / self._peak_flops if self._peak_flops else math.nan,
            "data_wait_seconds": self._waited,
            "data_wait_share": self._waited / seconds,
        }
        line = {name: float(x) if math.isfinite(x) else None for name, x in values.items()}
        self._logs.write({"step": step, **line, "skipped_steps": self._skipped})
        self._since, self._waited, self._skipped = (step, now), 0.0, 0
        self._report(step, values, now)

    def _report(self, step: int, values: Line, now: float) -> None:
        pace = (now - self._first[1]) / (step - self._first[0])
        left = datetime.timedelta(seconds=round(pace * (self._end - step)))
        text = (
            f"step {step:,}/{self._end:,}  loss {values['loss']:.3f}  "
            f"{values['tokens_per_second']:,.0f} tokens/s  {left} left"
        )
        self._bar.update(self._task, description=text)
        if "eval_loss" in values:
            text += f"  held-out {values['eval_loss']:.3f} (unigram {values['unigram_loss']:.3f})"
        elif not self._bar.disable or now - self._reported_at < _REPORT_SECONDS:
            return
        _logger.info(text)
        self._reported_at = now

    def _stop_trace(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
