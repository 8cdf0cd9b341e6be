"""Whether `auto` may use a GPU kernel."""


def is_trusted(kernel: str) -> bool:
    """Returns whether `auto` may use `kernel`."""
    return kernel != "hopper"
