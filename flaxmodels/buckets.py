"""The few lengths that inputs are padded to, since each shape costs a compilation."""


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def bucket_length(length: int) -> int:
    """16, 32, 64, 128, 192, 256, 384, ..., 2048, 2560, 3072, ...: finer as padding costs more."""
    ceiling = max(power_of_two(length), 16)
    step = ceiling // (1 if ceiling <= 128 else 4 if ceiling <= 2048 else 8)
    return max(-(-length // step), 1) * step
