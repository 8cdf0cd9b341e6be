"""`flaxmodels fill-mask` and `flaxmodels embed`."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import flaxmodels as fm
from flaxmodels.cli import options
from flaxmodels.cli.output import JsonFlag, print_json, print_json_list, printable

logger = logging.getLogger(__name__)

Texts = Annotated[list[str] | None, typer.Argument(help="The texts.", metavar="[TEXT]...")]
File = Annotated[
    str | None,
    typer.Option(
        "--file", "-f", help="A text on each line that is not blank; - is standard input."
    ),
]
MaxLength = Annotated[int | None, typer.Option(help="The most tokens in a text.")]
Truncate = Annotated[bool, typer.Option(help="Cut a longer text and say so, or else refuse it.")]


def fill_mask(
    model: options.Model,
    texts: Texts = None,
    file: File = None,
    top_k: Annotated[int, typer.Option(min=1, help="Guesses for each mask.")] = 5,
    targets: Annotated[
        list[str] | None,
        typer.Option(
            "--target", "--targets", help="Score only this token, space included. May be repeated."
        ),
    ] = None,
    max_length: MaxLength = None,
    truncate: Truncate = False,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    revision: options.Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Guess the tokens behind the masks in texts."""
    inputs = _inputs(texts, file)
    results = _pipeline("fill-mask", model, dtype, quantize, revision).stream(
        inputs, top_k=top_k, targets=targets or None, max_length=max_length, truncation=truncate
    )
    one_text = texts is not None and len(texts) == 1
    if as_json:
        return print_json(*results) if one_text else print_json_list(results)
    for number, result in enumerate(results, 1):
        masks = result if isinstance(result[0], list) else [result]
        for mask, guesses in enumerate(masks, 1):
            if not one_text or len(masks) > 1:
                print(f"Text {number}, mask {mask}:")
            _print_guesses(guesses)
    return None


def embed(
    model: options.Model,
    texts: Texts = None,
    file: File = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Write a .npy file, a row for each text.")
    ] = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of the model's prompts.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A prompt of your own.")] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Scale to length 1.")] = False,
    per_token: Annotated[
        bool, typer.Option("--per-token", help="Print every token's features, as JSON.")
    ] = False,
    max_length: MaxLength = None,
    truncate: Truncate = True,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn each text into a vector."""
    from flaxmodels import npy

    if per_token and (out or prompt_name or prompt or normalize):
        raise fm.UserError("--per-token takes no --out, --prompt, --prompt-name or --normalize.")
    if out:
        npy.check_destination(out, overwrite)
    inputs = _inputs(texts, file)
    settings: dict[str, Any] = {"max_length": max_length, "truncation": truncate}
    if not per_token:
        settings |= {"prompt_name": prompt_name, "prompt": prompt}
        settings |= {"normalize_embeddings": normalize}
    task = "feature-extraction" if per_token else "embedding"
    vectors = _pipeline(task, model, dtype, quantize, revision).stream(inputs, **settings)
    if out:
        shape = npy.write_rows(out, vectors, overwrite)
        if as_json:
            print_json({"file": str(out), "shape": shape})
        else:
            print(printable(f"Wrote {shape[0]} vectors of width {shape[1]} to {out}."))
    elif as_json or per_token:
        print_json_list(vector.tolist() for vector in vectors)
    else:
        for vector in vectors:
            print("\t".join(map("{:.9g}".format, vector.tolist())))


def _pipeline(
    task: str, model: str, dtype: str | None, quantize: str | None, revision: str | None
) -> Any:
    return fm.pipeline(
        task, model, dtype=dtype, quantize=quantize, revision=revision, mesh=replicas()
    )


def replicas() -> Any:
    """A mesh with a copy of the model on each device of this machine, if it has several."""
    import jax

    from flaxmodels.sharding import make_mesh

    devices = jax.local_devices()
    return make_mesh(fsdp=1, devices=devices) if len(devices) > 1 else None


def _inputs(texts: list[str] | None, file: str | None) -> Iterable[str]:
    if bool(texts) == (file is not None):
        raise fm.UserError("Give texts or --file, and only one of the two.")
    if file is None:
        return texts or []
    lines = _filled_lines(file)
    # The first is read now, so that a bad file fails before the model is loaded.
    return itertools.chain([next(lines)], lines)


def _filled_lines(file: str) -> Iterator[str]:
    from flaxmodels.readers import read_lines

    filled = blank = 0
    for line in read_lines(file):
        if line.strip():
            filled += 1
            yield line
        else:
            blank += 1
    if not filled:
        raise fm.UserError(f"{'Standard input' if file == '-' else file} holds no text.")
    if blank:
        logger.info(f"Blank lines skipped: {blank}.")


def _print_guesses(guesses: list[dict[str, Any]]) -> None:
    words = [printable(guess["token_str"].strip() or repr(guess["token_str"])) for guess in guesses]
    width = max(map(len, words))
    for word, guess in zip(words, guesses, strict=True):
        sequence = printable(" ".join(guess["sequence"].split()))
        print(f"{guess['score']:.4f}  {word:<{width}}  {sequence}")
