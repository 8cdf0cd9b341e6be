"""The accelerators that we know, by their makers' figures."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Chip:
    """`kinds` are JAX's names for the device; `flops` is its dense bfloat16 peak."""

    platform: str
    kinds: tuple[str, ...]
    flops: float
    memory_bytes: int
    cores: int


CHIPS = {
    "v5e": Chip("tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 16 << 30, cores=1),
    "v5p": Chip("tpu", ("TPU v5", "TPU v5p"), 459e12, 95 << 30, cores=2),
    "v6e": Chip("tpu", ("TPU v6 lite", "TPU v6e"), 918e12, 31 << 30, cores=1),
    "h100": Chip("gpu", ("NVIDIA H100 80GB HBM3",), 989e12, 79 << 30, cores=132),
}


def peak_flops(device_kind: str) -> float | None:
    return next((chip.flops for chip in CHIPS.values() if device_kind in chip.kinds), None)
