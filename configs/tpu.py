"""The `tpu` keys of a run. docs/tpu.md explains them, and `flaxmodels doctor` finds the best."""

from dataclasses import dataclass

from flaxmodels.errors import UserError

BLOCK_SIZES = (128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class TpuConfig:
    """How splash attention divides its work. None leaves the choice to the chip's generation.

    Attributes:
        band_block: the most tokens in a block, in layers whose window is bounded on both sides.
        global_block: the same in the other layers, causal ones included.
        fused_backward: whether one kernel computes all three gradients of a global layer.
    """

    band_block: int | None = None
    global_block: int | None = None
    fused_backward: bool | None = None

    def __post_init__(self) -> None:
        for name in ("band_block", "global_block"):
            if (size := getattr(self, name)) not in (None, *BLOCK_SIZES):
                sizes = ", ".join(map(str, BLOCK_SIZES))
                raise UserError(f"tpu.{name} must be one of {sizes}, not {size}.")
