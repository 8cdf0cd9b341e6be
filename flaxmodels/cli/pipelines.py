"""`flaxmodels fill-mask` and `flaxmodels embed`."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, Annotated, Any

import typer

import flaxmodels as fm
from flaxmodels.cli import options
from flaxmodels.cli.inputs import Inputs
from flaxmodels.cli.output import JsonFlag, print_json, print_json_list, printable

Truncate = Annotated[bool, typer.Option(help="Cut a longer text and say so, or else refuse it.")]


def fill_mask(
    call: typer.Context,
    model: options.Model,
    texts: options.Texts = None,
    file: options.File = None,
    columns: options.TextColumns = None,
    top_k: Annotated[int, typer.Option(min=1, help="Guesses for each mask.")] = 5,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target", "--targets", help="Score only this token, space included. May be repeated."
        ),
    ] = None,
    max_length: options.MaxLength = None,
    truncate: Truncate = False,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    revision: options.Revision = None,
    base: options.Base = None,
    as_json: JsonFlag = False,
) -> None:
    """Guess the tokens behind the masks in texts."""
    given = Inputs(texts, file, columns)
    inputs = given.read()
    results = fm.pipeline("fill-mask", model, **options.load_options(call.params)).stream(
        inputs, top_k=top_k, targets=targets or None, max_length=max_length, truncation=truncate
    )
    if as_json:
        return print_json(*results) if given.is_one else print_json_list(results)
    for number, result in enumerate(results, 1):
        masks = result if isinstance(result[0], list) else [result]
        for mask, guesses in enumerate(masks, 1):
            if not given.is_one or len(masks) > 1:
                print(f"Text {number}, mask {mask}:")
            _print_guesses(guesses)
    return None


def embed(
    call: typer.Context,
    model: options.Model,
    texts: options.Texts = None,
    file: options.File = None,
    columns: options.TextColumns = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write a .npy file, a row for each text.")
    ] = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of the model's prompts.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A prompt of your own.")] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Scale to length 1.")] = False,
    per_token: Annotated[
        bool, typer.Option("--per-token", help="Print every token's features, as JSON.")
    ] = False,
    max_length: options.MaxLength = None,
    truncate: Truncate = True,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    revision: options.Revision = None,
    base: options.Base = None,
    overwrite: options.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn each text into a vector."""
    from flaxmodels.io.writing import check_new_file

    if per_token and (out or prompt_name or prompt or normalize):
        raise fm.UserError("--per-token takes no --out, --prompt, --prompt-name or --normalize.")
    if out:
        check_new_file(out, ".npy", overwrite)
    inputs = Inputs(texts, file, columns).read()
    settings: dict[str, Any] = {"max_length": max_length, "truncation": truncate}
    if not per_token:
        settings |= {"prompt_name": prompt_name, "prompt": prompt}
        settings |= {"normalize_embeddings": normalize}
    task = "feature-extraction" if per_token else "embedding"
    pipe = fm.pipeline(task, model, **options.load_options(call.params))
    vectors = pipe.stream(inputs, **settings)
    if out:
        shape = _write_npy(out, vectors, overwrite)
        if as_json:
            print_json({"file": str(out), "shape": shape})
        else:
            print(printable(f"Wrote {shape[0]} vectors of width {shape[1]} to {out}."))
    elif as_json or per_token:
        print_json_list(vector.tolist() for vector in vectors)
    else:
        for vector in vectors:
            print("\t".join(map("{:.9g}".format, vector.tolist())))


def _print_guesses(guesses: list[dict[str, Any]]) -> None:
    words = [printable(guess["token_str"].strip() or repr(guess["token_str"])) for guess in guesses]
    width = max(map(len, words))
    for word, guess in zip(words, guesses, strict=True):
        sequence = printable(" ".join(guess["sequence"].split()))
        print(f"{guess['score']:.4f}  {word:<{width}}  {sequence}")


def _write_npy(path: Path, rows: Iterable[Any], overwrite: bool) -> tuple[int, int]:
    """Writes float32 rows of one width, and returns the shape. The file appears when whole."""
    from flaxmodels.io.writing import new_file

    count = width = 0
    with new_file(path, ".npy", overwrite) as file:
        for row in rows:
            if not count:
                width = len(row)
                _write_header(file, count, width)
            file.write(row.astype("<f4").tobytes())
            count += 1
        _write_header(file, count, width)
    return count, width


def _write_header(file: IO[bytes], *shape: int) -> None:
    """NumPy pads a header so that the count of rows can grow in place."""
    from numpy.lib.format import write_array_header_1_0

    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    write_array_header_1_0(file, header)
