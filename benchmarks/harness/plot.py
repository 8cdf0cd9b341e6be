"""Speed against length, from the `inference` rows, as a small SVG."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness.run import Result


def curves(results: Mapping[str, Result], dtype: str) -> dict[str, dict[int, float]]:
    """Returns each contestant's tokens/s by length. Compiled transformers gets its best rate."""
    found: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for name, result in results.items():
        if shape := re.fullmatch(rf"inference/\d+x(\d+)-{dtype}", name):
            for report in result["contestants"]:
                if "fastest" in report and "error" not in report:
                    curve = found[re.sub(r"-\w+-compiled", "-compiled", report["name"])]
                    length, rate = int(shape[1]), result["work"] / report["seconds"]
                    curve[length] = max(rate, curve.get(length, 0))
    return {name: dict(sorted(curve.items())) for name, curve in found.items()}


def write(results: Mapping[str, Result], dtype: str, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure, drawn = Figure(figsize=(6.4, 3.4), layout="constrained"), curves(results, dtype)
    axes = figure.subplots()
    for name, curve in drawn.items():
        width = 2.5 if name == "flaxmodels" else 1.2
        axes.plot(list(curve), list(curve.values()), "o-", linewidth=width, label=name)
    lengths = sorted({length for curve in drawn.values() for length in curve})
    axes.set(xscale="log", xlabel="tokens in a text", ylabel="tokens/s", ylim=(0, None))
    axes.set_title(f"UltraBERT-150M's shape, {dtype}")
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(file, format="svg", metadata={"Date": None})
