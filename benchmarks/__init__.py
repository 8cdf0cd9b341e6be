"""Speed and memory beside the peers. Run `python -m benchmarks --help` in the checkout."""

import importlib

from benchmarks.rows import Row

# Modules of this package, each with `rows(device)`. They import jax and torch in contestants only.
SUITES = (
    "attention",
    "inference",
    "embedding",
    "decoding",
    "evaluation",
    "loading",
    "training",
    "language_models",
    "objectives",
    "heads",
    "loader",
)


def all_rows(device: str) -> dict[str, Row]:
    """Every row for "cpu" or "cuda", by its full name."""
    return {
        f"{suite}/{row.name}": row
        for suite in SUITES
        for row in importlib.import_module(f"benchmarks.{suite}").rows(device)
    }
