"""Estimates where an H100 would spend its time, in milliseconds. It needs jax[cuda13] and no card.

These are estimates, for finding waste and comparing programs. They are never measurements.
"""

import argparse
import collections
import re
import sys

import jax

from benchmarks.estimate.costs import costs
from benchmarks.estimate.programs import PROGRAMS

_KINDS = ("matmuls", "waiting", "attention", "rest")


def main() -> int:
    """Prints a table, and returns 1 if a program misses its target."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression on the names")
    parser.add_argument("--operations", type=int, default=0, help="list so many of the rest")
    options = parser.parse_args()
    if not (chosen := [name for name in PROGRAMS if re.search(options.pattern, name)]):
        parser.error(f"No program matches. There are {', '.join(PROGRAMS)}.")
    jax.config.update("jax_platforms", "cpu")

    print(f"| Program | {' | '.join(map(str.capitalize, _KINDS))} | Target for the rest | GB |")
    print("|---" * (len(_KINDS) + 3) + "|")
    missed = False
    for name in chosen:
        compiled, target = PROGRAMS[name].compile(), PROGRAMS[name].target
        totals, rest = collections.defaultdict(float), collections.Counter()
        for kind, label, seconds in costs(compiled.as_text()):
            totals[kind] += 1e3 * seconds
            if kind == "rest":
                rest[label] += 1e3 * seconds
        missed |= totals["rest"] > (target or totals["rest"])
        times = " | ".join(f"{totals[kind]:.1f}" for kind in _KINDS)
        scratch = compiled.memory_analysis().temp_size_in_bytes / 1e9
        print(f"| `{name}` | {times} | {target or ''} | {scratch:.2f} |", flush=True)
        for label, milliseconds in rest.most_common(options.operations):
            print(f"{milliseconds:8.2f}  {label[:100]}", file=sys.stderr)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
