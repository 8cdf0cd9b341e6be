"""How commands print their results."""

import json
import re
from collections.abc import Iterable
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    """Prints one line of JSON to standard output."""
    print(json.dumps(value))


def print_json_list(items: Iterable[object]) -> None:
    """Prints one JSON array as its items arrive, an item to a line."""
    before = "["
    for item in items:
        print(before, json.dumps(item), sep="\n", end="")
        before = ","
    print("[]" if before == "[" else "\n]")


def printable(text: str) -> str:
    """Spells out control characters, so that a user's text cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
