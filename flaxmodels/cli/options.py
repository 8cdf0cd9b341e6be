"""Arguments and options that several commands take."""

from typing import Annotated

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
