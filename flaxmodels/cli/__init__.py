"""The `flaxmodels` command. Its modules import JAX inside commands, so that help is instant."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import flaxmodels
from flaxmodels.cli import (
    convert,
    doctor,
    evaluation,
    generation,
    pipelines,
    predict,
    prune,
    show_mask,
    train,
)
from flaxmodels.cli.output import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(pipelines.fill_mask)
app.command()(pipelines.embed)
app.command()(predict.predict)
app.command()(generation.generate)
app.command()(generation.chat)
app.command()(show_mask.show_mask)
app.command()(convert.convert)
app.command()(evaluation.verify)
app.command("eval")(evaluation.evaluate)
app.command()(doctor.doctor)
app.command()(train.tokenize)
app.command()(train.train)
app.command()(train.plan)
app.command()(prune.prune)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(flaxmodels.__version__)
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run, convert and train transformers with banded attention, in JAX."""
    _keep_compilations()
    _log_to_stderr()


def _keep_compilations() -> None:
    """Turns on JAX's persistent cache. JAX reads these on import; the user's own settings win."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(caches / "flaxmodels" / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, since a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)


def _log_to_stderr() -> None:
    logger = logging.getLogger("flaxmodels")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits: with 2 for a user's mistake, with 1 if the system refuses."""
    try:
        app(arguments, prog_name="flaxmodels")
    except Exception as error:  # Naming UserError here would slow --help down.
        if not isinstance(error, flaxmodels.UserError | OSError | ImportError):
            raise
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, flaxmodels.UserError) else 1)
