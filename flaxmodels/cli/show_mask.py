"""`flaxmodels show-mask`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

import flaxmodels as fm
from flaxmodels.cli import options
from flaxmodels.cli.output import JsonFlag, print_json, printable


def show_mask(
    model: options.Model,
    text: Annotated[str | None, typer.Argument(metavar="TEXT")] = None,
    file: Annotated[Path | None, typer.Option(help="Read the text from this file.")] = None,
    image: Annotated[Path | None, typer.Option(help="Draw into this .png file.")] = None,
    revision: options.Revision = None,
    base: options.Base = None,
    overwrite: options.Overwrite = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw which tokens see which, in local and global layers. Needs no weights."""
    from flaxmodels import mask_drawing
    from flaxmodels.io.writing import check_new_file, new_file
    from flaxmodels.readers import read_lines

    if (text is None) == (file is None):
        raise fm.UserError("Give either TEXT or --file.")
    if image:
        check_new_file(image, ".png", overwrite)
    whole = "\n".join(read_lines(file)) if file else text or ""
    masks = fm.attention_masks(model, whole, base=base, revision=revision)
    if image:
        with new_file(image, ".png", overwrite) as png:
            mask_drawing.as_image(masks).save(png, "png")
    if as_json:
        print_json([vars(mask) for mask in masks])
    elif image:
        print(printable(f"Wrote {image}."))
    else:
        print(mask_drawing.as_text(masks, shutil.get_terminal_size().columns))
