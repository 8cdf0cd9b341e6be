"""`flaxmodels eval` and `flaxmodels verify`."""

import traceback
from collections.abc import Sequence
from math import inf
from typing import Annotated, Any

import typer

import flaxmodels as fm
from flaxmodels.cli import options
from flaxmodels.cli.output import JsonFlag, print_json, print_json_list, printable


def evaluate(
    call: typer.Context,
    models: Annotated[
        list[str], typer.Argument(help="Hub ids or folders, a row each.", metavar="MODEL")
    ],
    task: Annotated[
        str, typer.Option(help="perplexity, mlm, classification, ner, qa, retrieval or similarity.")
    ],
    data: Annotated[str, typer.Option(help="A file, a folder or a glob.")],
    split: Annotated[str | None, typer.Option(help="By default test, if there are splits.")] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="ROLE=NAME", help="Names a column. May be repeated."),
    ] = None,
    max_length: Annotated[int | None, typer.Option(help="The most tokens in a window.")] = None,
    stride: Annotated[
        int | None,
        typer.Option(help="perplexity: the step from window to window. qa, ner: their overlap."),
    ] = None,
    mask_ratio: Annotated[float | None, typer.Option(help="mlm: by default 0.15.")] = None,
    seed: Annotated[int | None, typer.Option(help="mlm: by default 0.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the model's prompts, for queries or for pairs.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="A prompt of your own for those.")] = None,
    document_prompt: Annotated[str | None, typer.Option(help="A prompt for the corpus.")] = None,
    compare: Annotated[
        str | None, typer.Option(help="Precisions, a row each, such as float32,bfloat16,int4.")
    ] = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    attention: options.Attention = None,
    revision: options.Revision = None,
    base: options.Base = None,
    batch_tokens: Annotated[
        int | None, typer.Option(help="Tokens in a batch, over all devices.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score models on a task, side by side."""
    from flaxmodels import evaluation, readers

    own = ("models", "task", "data", "compare", "as_json", "columns")
    given = _given(**{name: value for name, value in call.params.items() if name not in own})
    given |= {"columns": readers.parse_columns(columns)} if columns else {}
    precisions = [name.strip() for name in compare.split(",")] if compare else []
    results: list[dict[str, Any]] = []
    try:
        for result in evaluation.results(models, task, data, precisions, **given):
            results.append(result)
    finally:  # A model that fails does not take the scores before it along.
        if results and not as_json:
            _print_scores(results)
        elif results and (precisions or len(models) > 1):
            print_json_list(results)
        elif results:
            print_json(results[0])


def verify(
    model: options.Model,
    against: Annotated[
        str | None,
        typer.Option(help="The checkpoint that MODEL was made from, or a file from --record."),
    ] = None,
    record: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep what transformers computed.")
    ] = None,
    text: Annotated[str | None, typer.Option(metavar="FILE", help="A text of your own.")] = None,
    length: Annotated[
        int | None, typer.Option(help="Tokens to run; by default enough to pass the window.")
    ] = None,
    head: Annotated[str | None, typer.Option(help="none leaves the head out.")] = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    quantize: options.Quantize = None,
    attention: options.Attention = None,
    revision: options.Revision = None,
    base: options.Base = None,
    overwrite: options.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare each layer with transformers. Exits with 1 if one departs, or 2 on an error."""
    from flaxmodels.readers import read_lines

    given = _given(
        head=head, dtype=dtype, quantize=quantize, attention=attention, revision=revision, base=base
    )
    try:
        given["text"] = None if text is None else "\n".join(read_lines(text))
        found = fm.verify(
            model, against, record=record, overwrite=overwrite, length=length, **given
        )
    # Any of these would otherwise exit with 1, which here is a verdict on the checkpoint.
    except fm.UserError:
        raise
    except (OSError, ImportError) as error:
        raise fm.UserError(str(error)) from error
    except Exception as error:
        traceback.print_exc()
        raise typer.Exit(2) from error
    if as_json:
        stages = [
            each._asdict() | {"passed": each.passed} | ({} if each.error < inf else {"error": None})
            for each in found.stages
        ]
        verdict = {"passed": found.passed, "first_departure": found.first_departure}
        print_json(verdict | vars(found) | {"stages": stages})
    else:
        _print_verification(found)
    raise typer.Exit(0 if found else 1)


def _print_verification(found: Any) -> None:
    lengths = " and ".join(map(str, found.lengths))
    print(printable(f"{found.model} in {found.precision}, attention {found.attention}"))
    print(printable(f"against {found.against} in {found.library}, on {lengths} tokens\n"))
    rows = [
        [x.name, f"{x.error:.1e}", f"{x.threshold:.0e}", "ok" if x.passed else "DEPARTS"]
        for x in found.stages
    ]
    _print_table([["stage", "error", "threshold", ""], *rows], text_columns=1)
    print("\nPassed." if found else f"\nFailed. The first to depart: {found.first_departure}.")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _print_scores(results: Sequence[dict[str, Any]]) -> None:
    """A row for each model. Counts and settings go below, but for those in which rows differ."""
    first = results[0]
    metrics = dict.fromkeys(name for each in results for name in _metrics(each))
    facts = [each["counts"] | each["settings"] for each in results]
    names = dict.fromkeys(name for each in facts for name in each)
    varying = [name for name in names if any(x.get(name) != facts[0].get(name) for x in facts)]
    rows = [["model", "revision", "precision", *metrics, *varying, "seconds"]]
    for each, own in zip(results, facts, strict=True):
        kind, colon, digits = each["revision"].rpartition(":")
        rows.append(
            [
                each["model"],
                kind + colon + digits[:8],
                "/".join(filter(None, [each["quantize"], each["dtype"]])),
                *("-" if each.get(name) is None else f"{each[name]:.4f}" for name in metrics),
                *(repr(own[name]) if name in own else "-" for name in varying),
                f"{each['seconds']:.1f}",
            ]
        )
    _print_table(rows, text_columns=3)
    data = first["data_read"][0] if len(first["data_read"]) == 1 else first["data"]
    print(printable(f"\n{first['task']} on {data} (sha256 {first['data_sha256'][:12]})"))
    shared = (f"{name}={facts[0][name]!r}" for name in names if name not in varying)
    print(printable(", ".join([*shared, f"on {first['devices']}"])))


def _metrics(result: dict[str, Any]) -> list[str]:
    """They come first in a result."""
    return list(result)[: list(result).index("task")]


def _print_table(rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """Text is aligned on the left, and the numbers that follow it on the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
