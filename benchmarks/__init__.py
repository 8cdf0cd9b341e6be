"""Speed and memory beside the peers. Run `python -m benchmarks --help` in the checkout."""

import importlib

from benchmarks.rows import Row

# Modules of this package, each with `rows()`, in the order in which they run: those with targets
# first. They import jax and torch in contestants only.
SUITES = (
    "hardware",
    "attention",
    "inference",
    "training",
    "decoding",
    "loading",
    "language_models",
    "objectives",
    "pipelines",
    "evaluation",
    "tokenizing",
    "saving",
    "runs",
    "growth",
)


def all_rows() -> dict[str, Row]:
    """Every row for the device, by its full name."""
    return {
        f"{suite}/{row.name}": row
        for suite in SUITES
        for row in importlib.import_module(f"benchmarks.{suite}").rows()
    }
