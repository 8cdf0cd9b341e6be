"""The `tpu` keys of a run. docs/tpu.md explains them, and `flaxmodels doctor` finds the best."""

from dataclasses import dataclass
from typing import Annotated

from flaxmodels.configs.fields import Section, satisfying

BLOCK_SIZES = (128, 256, 512, 1024, 2048)
_BlockSize = Annotated[int, satisfying(BLOCK_SIZES.__contains__, f"one of {BLOCK_SIZES}")]


@dataclass(frozen=True)
class TpuConfig(Section):
    """How splash attention divides its work. None leaves the choice to the chip's generation.

    Attributes:
        band_block: the most tokens in a block, in layers whose window is bounded on both sides.
        global_block: the same in the other layers, causal ones included.
        fused_backward: whether one kernel computes all three gradients of a global layer.
    """

    prefix = "tpu."
    band_block: _BlockSize | None = None
    global_block: _BlockSize | None = None
    fused_backward: bool | None = None
