"""Where a run's metrics go: metrics.jsonl, TensorBoard and Weights & Biases."""

import contextlib
import importlib
import json
import math
import tempfile
import time
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
from etils import epath

from flaxmodels.configs.run import RunConfig
from flaxmodels.errors import UserError
from flaxmodels.io.paths import copy_file, in_bucket, list_files
from flaxmodels.io.writing import replacing
from flaxmodels.train.run.folder import RunFolder

Line = dict[str, Any]

_STORED_LINE = pydantic.TypeAdapter(dict[str, int | float | None])
_UPLOAD_SECONDS = 60


class Logs:
    """Opening drops what was logged after `step`, which a resumed run will do again.

    A bucket's files cannot grow, so those of a run in one are written on disk and uploaded.
    """

    def __init__(self, config: RunConfig, run: RunFolder, step: int) -> None:
        self._root = run.root
        self._uploaded: dict[str, int] = {}
        self._uploaded_at = time.monotonic()
        self.last: Line = {}
        with contextlib.ExitStack() as stack:
            folder: Any = run.root
            if in_bucket(run.root):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="flaxmodels-"))
            self._folder = Path(folder)
            self._metrics_name = run.metrics.name
            self.tensorboard = self._folder / run.tensorboard.name
            stack.callback(self.upload)
            with replacing(epath.Path(self._folder / run.metrics.name)) as kept:
                for self.last in _lines_up_to(run.metrics, step):
                    kept.write(_encoded(self.last))
            self._metrics = stack.enter_context((self._folder / run.metrics.name).open("ab"))
            self._events = stack.enter_context(contextlib.closing(_Events(self.tensorboard, step)))
            self._wandb = stack.enter_context(_wandb_run(config, run, self._folder))
            self.close = stack.pop_all().close

    def write(self, line: Line) -> None:
        """Sends one `line` of metrics to every log."""
        self.last = line
        self._metrics.write(_encoded(line))
        self._metrics.flush()
        values = {key: value for key, value in line.items() if value is not None and key != "step"}
        self._events.write(line["step"], values)
        if self._wandb:
            self._wandb.log(values, step=line["step"])
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.upload()

    def upload(self) -> None:
        """Copies the logs that have grown to the run's bucket, if it is in one."""
        if not in_bucket(self._root):
            return
        events = epath.Path(self.tensorboard)
        for name in (self._metrics_name, *(f"{events.name}/{x}" for x in list_files(events))):
            path = epath.Path(self._folder / name)
            if path.exists() and self._uploaded.get(name) != (size := path.stat().length):
                copy_file(path, self._root / name)
                self._uploaded[name] = size
        self._uploaded_at = time.monotonic()


def _encoded(line: Line) -> bytes:
    return (json.dumps(line) + "\n").encode()


def _lines_up_to(path: epath.Path, step: int) -> Iterator[Line]:
    if path.exists():
        with path.open("rb") as file:
            for text in file:
                try:
                    line = _STORED_LINE.validate_json(text)
                except ValueError:
                    continue  # A kill can cut a line short.
                if (line.get("step") or math.inf) <= step:
                    yield line


class _Events:
    """TensorBoard's events. `SummaryWriter` would hang once a full disk has killed its thread."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        folder.mkdir(exist_ok=True)
        self._event = event_pb2.Event
        self._writer = EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}")
        # This tells TensorBoard to forget the later steps of earlier files.
        self._add(step=step + 1, session_log={"status": event_pb2.SessionLog.START})

    def write(self, step: int, values: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._add(step=step, summary={"value": scalars})

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), **fields))
        self._writer.flush()


def wandb_module(config: RunConfig) -> types.ModuleType | None:
    """Imports and returns wandb if `config` asks for it, and otherwise returns None."""
    try:
        return importlib.import_module("wandb") if config.log.wandb else None
    except ImportError as error:
        raise UserError("log.wandb needs the wandb package: install the wandb extra.") from error


def _wandb_run(config: RunConfig, run: RunFolder, folder: Path) -> Any:
    if not (wandb := wandb_module(config)):
        return contextlib.nullcontext()
    identity = {"id": (run.marker() or {}).get("id"), "name": run.root.name, "resume": "allow"}
    return wandb.init(project=config.log.wandb, config=config.flat(), dir=folder, **identity)
