"""`flaxmodels doctor`."""

import collections
import dataclasses

import typer

from flaxmodels.cli.output import JsonFlag, print_json, printable

_ROW = "{:<32}{:<10}{:<15}{:>9}{:>11}{:>10}  {}"


def doctor(as_json: JsonFlag = False) -> None:
    """Check every attention back end on this machine's devices. Exits with 1 if any fails."""
    from flaxmodels import diagnosis

    environment = diagnosis.environment()
    if not as_json:
        devices = collections.Counter(environment["devices"])
        print("Devices: ", ", ".join(f"{count} × {kind}" for kind, count in devices.items()))
        print("Versions:", ", ".join(map(" ".join, environment["versions"].items())), end="\n\n")
        print(
            _ROW.format("workload", "dtype", "back end", "output", "gradients", "ms", "").rstrip()
        )

    checks = []
    for check in diagnosis.check_backends():
        checks.append(check)
        if not as_json:
            backend = check.backend + " (auto)" * check.is_auto
            errors = (_figure(x, ".1e") for x in (check.output_error, check.gradient_error))
            verdict = check.status + (f": {printable(check.reason)}" if check.reason else "")
            time = _figure(check.milliseconds, ".2f")
            print(
                _ROW.format(check.workload, check.dtype, backend, *errors, time, verdict),
                flush=True,
            )

    failed = sorted({check.backend for check in checks if check.status == "failed"})
    if as_json:
        print_json(environment | {"checks": [dataclasses.asdict(check) for check in checks]})
    else:
        print("\nErrors are relative to the float32 reference. Times are forward and backward.")
        print(f"Failed: {', '.join(failed)}." if failed else "All is well.")
    if failed:
        raise typer.Exit(1)


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
