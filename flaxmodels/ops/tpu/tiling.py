"""Chooses how splash attention divides a call, from its shape, the chip and the run's keys."""

import dataclasses
from contextlib import AbstractContextManager

import jax

from flaxmodels.configs.tpu import BLOCK_SIZES, TpuConfig
from flaxmodels.ops.device import target_device
from flaxmodels.ops.mask import Spec, Window
from flaxmodels.ops.tpu.generations import generation
from flaxmodels.ops.tpu.schedule import in_window

_CONFIG = jax.make_user_context(TpuConfig())

# The fused backward pass writes a whole copy of the queries' gradient for each block of keys.
# At 32,768 tokens that would be 32 copies or more, so memory would be quadratic in length.
_MOST_GRADIENT_COPIES = 8
# Heads of 256 double the size of every buffer in VMEM.
_WIDE_HEAD_BLOCK = 512
# A kernel's two tables take 3 bytes a step. They get half of a core's 1 MiB of scalar memory.
_MOST_STEPS = 2**19 // 3


def configured(config: TpuConfig) -> AbstractContextManager[None]:
    """Applies `config` to the attention calls traced within. It is part of `jit`'s cache key."""
    return _CONFIG(config)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How one call is divided.

    Attributes:
        block: the number of queries, and of keys, in a block.
        fused_backward: whether one kernel computes all three gradients.
        follows_segments: whether each row skips blocks by its own segment ids.
    """

    block: int
    fused_backward: bool
    follows_segments: bool

    @property
    def compute_block(self) -> int:
        """Returns how many keys are scored at once, which bounds the scores held in VMEM."""
        return min(self.block, 512)


def choose_tiling(query: jax.Array, key: jax.Array, spec: Spec) -> Tiling:
    """Returns the tiling for a call. It reads only the shapes of `query` and `key`."""
    config, chip = _CONFIG.value, generation(target_device())
    lengths = query.shape[1], key.shape[1]
    has_segments = spec.keys.segment_ids is not None
    is_band = None not in spec.window

    largest = config.band_block if is_band else config.global_block
    if largest is None:
        largest = min(chip.packed_block if has_segments else chip.block, _half_width(spec.window))
        if query.shape[3] > 128:
            largest = min(largest, _WIDE_HEAD_BLOCK)
    block = _fitting_block(min(lengths), largest)
    follows_segments = has_segments and max(lengths) > block

    fused = config.fused_backward
    if fused is None:
        # The fused kernel has to take rows with schedules of their own one at a time.
        fused = chip.fused_backward and not follows_segments
    # It also steps through every block, however narrow a band is.
    fused = fused and not is_band and key.shape[1] <= _MOST_GRADIENT_COPIES * block
    return Tiling(block, fused, follows_segments)


def rows_per_call(query: jax.Array, key: jax.Array, spec: Spec, tiling: Tiling) -> int:
    """Returns how many rows one call of a kernel takes end to end, a divisor of the batch size."""
    if not tiling.follows_segments or tiling.fused_backward:
        return 1
    batch = len(query)
    lengths = query.shape[1], key.shape[1]
    reached = in_window(lengths, (tiling.block, tiling.compute_block), spec.window)
    # Scalar memory may pad a table's last axis to 128 entries.
    width = -(-max(1, reached.sum(0).max(), reached.sum(1).max()) // 128) * 128
    most = _MOST_STEPS // (max(reached.shape) * width)
    return max((rows for rows in range(1, min(batch, most) + 1) if batch % rows == 0), default=1)


def _half_width(window: Window) -> int:
    left, right = window
    return max(BLOCK_SIZES) if left is None or right is None else (left + right) // 2


def _fitting_block(length: int, largest: int) -> int:
    """Returns the largest block up to `largest` that pads `length` by under an eighth."""
    fitting = (size for size in BLOCK_SIZES if size <= largest and -length % size < length / 8)
    return max(fitting, default=min(BLOCK_SIZES))
