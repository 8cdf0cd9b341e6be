"""The one exception that stands for a user's mistake."""


class UserError(ValueError):
    """Bad input, with a message that names the cause. Commands print it and exit with 2."""
