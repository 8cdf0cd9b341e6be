"""Results as text: the one table, in Markdown, and each row's details."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.harness.run import Result

Report = dict[str, Any]

_TITLES = (
    *("Row", "Work", "Through", "flaxmodels", "Peers, the best first", "× best"),
    *("First result, s", "Peak GB", "Difference", "Of the limit", "Target"),
)
# For a row's field, the row that measures the hardware's limit, and how to word that.
_HARDWARE = {
    "flops": ("hardware/matmul", "multiplies {:.0f} GFLOP/s"),
    "bytes_read": ("hardware/read", "reads {:.1f} GB/s"),
}
_LIMITS = {"seconds": ("s", 1), "added_bytes": ("GB above idle", 1e9)}


def markdown(results: Mapping[str, Result]) -> str:
    """Returns the table, with a line for each row and each way of using flaxmodels.

    A pair of figures gives ours, then the best peer's.
    """
    peaks = {
        field: results[name]["work"] / min(times)
        for field, (name, _) in _HARDWARE.items()
        if name in results
        and (times := [x["fastest"] for x in results[name]["contestants"] if "fastest" in x])
    }
    lines = [_TITLES, ["---"] * len(_TITLES)]
    for result in results.values():
        lines += [_line(result, each, peaks) for each in result["contestants"] if each["through"]]
    notes = [f"- {note}" for note in _notes(results, peaks)]
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in lines), "", *notes])


def details(result: Result) -> str:
    """Returns the figures of every contestant in one row, as text."""
    columns = {
        "ms a call": ("seconds", 1e3, ",.2f"),
        f"{result['unit']}/s": ("rate", 1, ".4g"),
        "first result s": ("first_result", 1, ".1f"),
        "peak GB": ("peak_bytes", 1e-9, ".2f"),
        "difference": ("difference", 1, ".1e"),
        "spent s": ("spent", 1, ".0f"),
    }
    lines = [f"{result['name']:<44}" + "".join(f"{title:>15}" for title in columns)]
    for report in result["contestants"]:
        rate = {"rate": result["work"] / report["seconds"]} if "seconds" in report else {}
        figures = report | rate
        cells = (
            format(figures[key] * factor, form) if key in figures else "-"
            for key, factor, form in columns.values()
        )
        remark = "  given up" if report.get("is_bound") else ""
        if "error" in report:
            remark = f"  FAILED: {report['error']}\n{report.get('log', '')}".rstrip()
        lines.append(f"  {report['name']:<42}{''.join(f'{cell:>15}' for cell in cells)}{remark}")
    return "\n".join(lines) + "\n"


def _line(result: Result, ours: Report, peaks: Mapping[str, float]) -> list[str]:
    variant = "" if ours["through"] == "command" else ours["name"].removeprefix("flaxmodels")
    work = f"{result['work']:,.0f} {result['unit']}"
    start = [f"`{result['name']}`", work, ours["through"] + variant.replace("-", ", ")]
    if "seconds" not in ours:
        return [*start, "failed", *[""] * (len(_TITLES) - 4)]
    peers = _peers(result, ours["through"])
    pair = [ours, *(each for each in peers[:1] if not each.get("is_bound"))]
    least, field = max(((result[key] / peaks[key], key) for key in peaks), default=(0, ""))
    return [
        *start,
        _speed(result, ours),
        "; ".join(f"{each['name']} {_speed(result, each)}" for each in peers),
        _ratio(ours, peers[0]) if peers else "",
        " / ".join(f"{each['first_result']:.1f}" for each in pair),
        " / ".join(f"{each['peak_bytes'] / 1e9:.2f}" for each in pair),
        f"{ours['difference']:.0e}" if "difference" in ours else "",
        f"{least / ours['seconds']:.0%} {'matmul' if field == 'flops' else 'read'}" * bool(least),
        "; ".join(_verdicts(result, ours, peers)),
    ]


def _peers(result: Result, through: str) -> list[Report]:
    """Returns the peers' reports, the fastest first.

    Beside a command, a peer is timed from its start to its first result.
    """
    key = "first_result" if through == "command" else "seconds"
    timed = [
        x | {"seconds": x[key]} for x in result["contestants"] if key in x and not x["through"]
    ]
    return sorted(timed, key=lambda each: each["seconds"])


def _speed(result: Result, report: Report) -> str:
    is_rate, seconds = result["unit"] == "tokens", report["seconds"]
    figure = result["work"] / seconds if is_rate else seconds
    bound = ("< " if is_rate else "> ") if report.get("is_bound") else ""
    return bound + format(figure, ",.0f" if figure >= 100 else ".3g") + ("/s" if is_rate else " s")


def _ratio(ours: Report, peer: Report) -> str:
    return ("> " if peer.get("is_bound") else "") + f"{peer['seconds'] / ours['seconds']:.2f}"


def _verdicts(result: Result, ours: Report, peers: Sequence[Report]) -> Iterator[str]:
    for name, target in result["targets"].items():
        best = next((each for each in peers if each["name"].startswith(name)), None)
        if best is None:
            yield f"{target:g}× {name}: not run"
        else:
            short = "open" if best.get("is_bound") else "missed"
            verdict = "met" if best["seconds"] >= target * ours["seconds"] else short
            yield f"{target:g}× {name}: {_ratio(ours, best)}, {verdict}"
    for key, limit in result["limits"].items():
        (unit, size), verdict = _LIMITS[key], "met" if ours[key] <= limit else "missed"
        yield f"{limit / size:.2g} {unit}: {ours[key] / size:.2f}, {verdict}"


def _notes(results: Mapping[str, Result], peaks: Mapping[str, float]) -> Iterator[str]:
    if any(result["quick"] for result in results.values()):
        yield "The models were tiny, so these figures only show that the rows run."
    if measured := [_HARDWARE[field][1].format(peak / 1e9) for field, peak in peaks.items()]:
        yield f"At best, this hardware {' and '.join(measured)}."
    reports = [(name, each) for name, result in results.items() for each in result["contestants"]]
    if versions := sorted({each["version"] for _, each in reports if "version" in each}):
        yield f"Measured with {' and '.join(versions)}."
    for name, report in reports:
        if "error" in report:
            yield f"`{name}`, {report['name']}: {report['error']}"
