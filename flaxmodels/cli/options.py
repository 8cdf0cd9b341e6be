"""Arguments and options that several commands take."""

from typing import Annotated, Any

import typer

Model = Annotated[
    str, typer.Argument(help="A hub id, or a transformers, Orbax or run folder.", metavar="MODEL")
]
Dtype = Annotated[
    str | None, typer.Option(help="float32, bfloat16 or float16; by default the checkpoint's.")
]
Quantize = Annotated[str | None, typer.Option(help="Keep the weights in int8 or int4.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result.")]
Attention = Annotated[str | None, typer.Option(help="The attention back end; by default auto.")]
Base = Annotated[str | None, typer.Option(help="The model that a LoRA adapter is merged into.")]
Texts = Annotated[
    list[str] | None,
    typer.Argument(help="The texts; by default the lines of a pipe.", metavar="[TEXT]..."),
]
File = Annotated[
    str | None,
    typer.Option("--file", "-f", help="Records, or a text on each line; - is standard input."),
]
TextColumns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="Names a column, as text=body does."),
]
MaxLength = Annotated[int | None, typer.Option(min=1, help="The most tokens in a text.")]


def load_options(parameters: dict[str, Any], split: bool = False) -> dict[str, Any]:
    """Returns `load`'s keywords among a command's `parameters`, with a mesh of all devices.

    Each device holds a copy of the model, or with `split` a part, so that a large one fits.
    """
    import jax

    from flaxmodels.sharding import make_mesh

    devices = jax.local_devices()
    mesh = make_mesh(fsdp=1, tensor=len(devices) if split else 1, devices=devices)
    options = {name: parameters[name] for name in ("dtype", "quantize", "revision", "base")}
    return options | {"mesh": mesh if len(devices) > 1 else None}
