"""The summary of a run: how each part ended, and the name of everything that failed."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

SUMMARY, RESULTS = "summary.md", "results.jsonl"
WAITING, RUNNING, PASSED, FAILED = "not started", "did not finish", "passed", "failed"
CUT, NO_TIME = "cut by the time limit", "not started: no time was left"

# pytest puts the verdict first if it has workers, and last if it has none.
_FAILED_TESTS = (
    re.compile(r"(?m)^\[gw\d+\] .*?\b(?:FAILED|ERROR) (\S+::.*?) *$"),
    re.compile(r"(?m)^(\S+::.*?) (?:FAILED|ERROR)\b"),
    re.compile(r"(?m)^_+ ERROR collecting (\S+) _+$"),
)
_FAILED_CHECK = re.compile(r"(?m)^.*  failed\b.*$")


@dataclasses.dataclass
class Outcome:
    """How one part went. `rows` are the benchmark rows that it should give."""

    log: Path
    state: str = WAITING
    seconds: float = 0
    rows: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.log.stem


class Summary:
    """Keeps `summary.md` up to date, so that it holds whenever the run is killed."""

    def __init__(self, out: Path, title: str, names: Sequence[str]) -> None:
        self._out, self._title, self.table = out, title, ""
        self.outcomes = {name: Outcome(out / f"{name}.log") for name in names}

    def failures(self) -> list[str]:
        return [f"{x.name}: {text}" for x in self.outcomes.values() for text in self._failures(x)]

    def write(self) -> str:
        lines = [f"# {self._title}", "", "| Part | Result | Seconds |", "|---|---|---|"]
        for each in self.outcomes.values():
            state = FAILED if each.state == PASSED and any(self._failures(each)) else each.state
            lines.append(f"| {each.name} | {state} | {each.seconds:.0f} |")
        failures = [f"- {each}" for each in self.failures()] or ["There were none."]
        results = ["## Results", "", self.table.strip(), ""] if self.table else []
        text = "\n".join([*lines, "", *results, "## Failures", "", *failures, ""])
        # A kill must not find the file half written.
        (partial := self._out / f"{SUMMARY}.partial").write_text(text, "utf-8")
        partial.replace(self._out / SUMMARY)
        return text

    def _failures(self, outcome: Outcome) -> Iterator[str]:
        log = outcome.log.read_text("utf-8", "replace") if outcome.log.exists() else ""
        named = [*dict.fromkeys(test for pattern in _FAILED_TESTS for test in pattern.findall(log))]
        if outcome.name == "doctor":
            named += [" ".join(line.split()) for line in _FAILED_CHECK.findall(log)]
        results = self._results()
        for row in outcome.rows:
            reports = results.get(row, ())
            named += [f"{row}, {x['name']}: {x['error']}" for x in reports if "error" in x]
        yield from named
        if outcome.state == FAILED and not named:
            yield (log.strip().splitlines() or ["it failed, and printed nothing"])[-1]
        elif outcome.state not in (PASSED, FAILED):
            yield outcome.state
        if missing := [row for row in outcome.rows if row not in results]:
            yield f"no result for {', '.join(missing)}"

    def _results(self) -> dict[str, list[dict[str, str]]]:
        """Returns the contestants' reports by row. A last line without its end is left out."""
        file = self._out / RESULTS
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return {each["name"]: each["contestants"] for each in map(json.loads, lines)}
