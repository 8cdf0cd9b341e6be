"""A run's folder: what lies where, and who may write there."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from typing import Any

from flaxmodels.configs.errors import UserError
from flaxmodels.convert.folders import RUN_FILE, RUN_VERSION, in_bucket, json_bytes
from flaxmodels.train.data.files import PARTIAL, absolute, write_file
from flaxmodels.train.data.manifest import read_versioned

_FORMAT = "flaxmodels-run"


class RunFolder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.root = root = absolute(location)
        self.config = root / "config.yaml"
        self.model = root / "model"
        self.tokenized = root / "tokenized"
        self.sources = self.tokenized / "sources.json"
        self.checkpoints = root / "checkpoints"
        self.export = root / "export"

    def marker(self) -> dict[str, Any] | None:
        """What says that the folder is a run's, with the run's `id`."""
        return read_versioned(self.root / RUN_FILE, _FORMAT, RUN_VERSION)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds a folder that is new, empty or a run's. On disk, no other process can meanwhile."""
        if self.root.exists() and not self.root.is_dir():
            raise UserError(f"out={self.root} is a file. Give a new folder.")
        self.root.mkdir(parents=True, exist_ok=True)
        with contextlib.nullcontext() if in_bucket(self.root) else self._locked():
            if self.marker() is None:
                for path in self.root.iterdir():
                    if not path.name.startswith(PARTIAL) and path.name != "lost+found":
                        raise UserError(
                            f"out={self.root} holds {path.name} and is no run. Give a new folder."
                        )
                marker = {"format": _FORMAT, "version": RUN_VERSION, "id": uuid.uuid4().hex}
                write_file(self.root / RUN_FILE, json_bytes(marker))
            for leftover in self.root.glob(f"{PARTIAL}*"):
                leftover.unlink()
            yield

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another process is training in {self.root}.") from None
            except OSError:
                pass  # Network file systems may have no locks.
            yield
        finally:
            os.close(descriptor)
