"""A count of finished texts, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress_bar(total: int | None, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts texts. With `show` None, only a terminal sees a long job."""
    if show is False or (show is None and not sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich import console, progress

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "texts",
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),
        transient=show is None,
    )
    task = bar.add_task("", total=total)
    shown_from = time.monotonic() + (0 if show else _QUIET_SECONDS)

    def advance(count: int) -> None:
        bar.advance(task, count)
        if time.monotonic() >= shown_from:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
