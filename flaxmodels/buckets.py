"""The few lengths that inputs are padded to, since each shape costs a compilation."""


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def bucket_length(length: int) -> int:
    """16, 32, 48, 64, 96, ..., 384, 512, 640, 768, 896, ...: finer as padding costs more."""
    ceiling = max(power_of_two(length), 16)
    step = max(ceiling // (4 if ceiling <= 512 else 8), 16)
    return max(-(-length // step), 1) * step
