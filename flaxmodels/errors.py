"""The one exception that stands for a user's mistake."""

from collections.abc import Collection


class UserError(ValueError):
    """Bad input, with a message that names the cause. Commands print it and exit with 2."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuses a setting that is none of `choices`."""
    if value not in tuple(choices):
        raise UserError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
