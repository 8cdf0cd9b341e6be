"""Folders for the contestants' inputs, which they share, and for their outputs."""

import fcntl
import functools
import importlib
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness.setting import inputs_folder

# How long this process has waited for each input, which is no part of any contestant's time.
waits: list[float] = []


def written_once(write: Callable[..., None]) -> Callable[..., Path]:
    """Turns `write(folder, *arguments)` into a function of the arguments that returns the folder.

    The first contestant to ask has it written by another process, to keep its own memory out of it.
    """

    @functools.wraps(write)
    def written(*arguments: Any) -> Path:
        start = time.time()
        folder = inputs_folder() / "-".join(map(str, [write.__name__.strip("_"), *arguments]))
        folder.mkdir(parents=True, exist_ok=True)
        with Path(f"{folder}.state").open("a") as state:
            fcntl.flock(state, fcntl.LOCK_EX)
            if not Path(state.name).read_text():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    pool.submit(
                        _write, write.__module__, write.__name__, folder, arguments
                    ).result()
                state.write("whole")
        waits.append(time.time() - start)
        return folder

    return written


def _write(module: str, name: str, folder: Path, arguments: tuple[Any, ...]) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    getattr(importlib.import_module(module), name).__wrapped__(folder, *arguments)


def new_path() -> Path:
    """Returns an unused path in the contestant's working folder, which the harness deletes."""
    return Path(tempfile.mkdtemp(dir=Path.cwd())) / "out"
