"""`flaxmodels prune`."""

from typing import Annotated

import typer

import flaxmodels as fm
from flaxmodels.cli import options
from flaxmodels.cli.output import JsonFlag, print_json, printable


def prune(
    model: options.Model,
    destination: Annotated[str, typer.Argument(help="A new folder, on disk or in a bucket.")],
    widths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WIDTH=N]...", help="Such as intermediate_size=1024 head_dim=128."),
    ] = None,
    to: Annotated[
        str | None,
        typer.Option(help="Take the widths of a preset, YAML file, config.json or checkpoint."),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            help="Calibration text: a file, folder, glob or token store. May be repeated."
        ),
    ] = None,
    rows: Annotated[int, typer.Option(help="How many rows to draw from it, at most.")] = 1024,
    length: Annotated[int, typer.Option(help="The tokens in each row.")] = 1024,
    text_field: Annotated[str, typer.Option(help="The field that holds a record's text.")] = "text",
    ranking: Annotated[str, typer.Option(help="activations, or random.")] = "activations",
    seed: Annotated[int, typer.Option(help="Picks the rows, and a smaller head's basis.")] = 0,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Cut a model's width.

    The channels, heads and neurons that are most active on a text are kept.
    """
    settings = dict(map(_width, widths or ()))
    import jax

    from flaxmodels import sharding, train
    from flaxmodels.io.folders import open_folder
    from flaxmodels.io.writing import check_destination
    from flaxmodels.train.pruning.api import check_request
    from flaxmodels.train.pruning.target import changed_widths, target_config

    # Mistakes are named before any weight is read.
    check_destination(destination, overwrite)
    before = open_folder(model, revision=revision).read_config()
    changes = changed_widths(before, target_config(before, to, settings))
    check_request(data or None, rows, length, ranking, seed)

    mesh = sharding.make_mesh() if jax.device_count() > 1 else None
    source = fm.load(model, dtype=dtype, revision=revision, mesh=mesh)
    how = {"rows": rows, "length": length, "text_field": text_field, "ranking": ranking}
    pruned = train.prune(source, data or None, to=to, seed=seed, **how, **settings)  # type: ignore[arg-type]
    pruned.save(destination, overwrite=overwrite)

    sizes = source.num_parameters, pruned.num_parameters
    if as_json:
        return print_json({"folder": destination, "parameters": sizes, **changes})
    for name, (old, new) in {**changes, "parameters": sizes}.items():
        print(f"{name:<22}{old:>15,} -> {new:,}")
    return print(printable(f"Wrote {destination}."))


def _width(setting: str) -> tuple[str, int]:
    name, _, value = setting.partition("=")
    if not value.isdecimal() or len(value) > 18:
        raise fm.UserError(f"A width is written like intermediate_size=1024, not {setting!r}.")
    return name.removeprefix("model."), int(value)
