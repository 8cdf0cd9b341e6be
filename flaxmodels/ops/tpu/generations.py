"""Block sizes and compiler options for each generation of TPU.

The values follow MaxText's recipes and tokamax's heuristics. We have timed none of them.
"""

import dataclasses
import os
import re
from collections.abc import Mapping

from jax.sharding import AbstractDevice

# Each group of options works as a whole. The values are spelled as on a command line.
_ASYNC_ALL_GATHER = {"xla_enable_async_all_gather": "true"}
_OVERLAPPED_ALL_GATHER = _ASYNC_ALL_GATHER | {"xla_tpu_overlap_compute_collective_tc": "true"}
_FUSED_ALL_GATHER = _OVERLAPPED_ALL_GATHER | {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
_UNFUSED_ALL_GATHER = _OVERLAPPED_ALL_GATHER | {"xla_tpu_enable_async_collective_fusion": "false"}
_PIPELINED_ALL_REDUCE = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_FUSED_REDUCE_SCATTER = {
    "xla_tpu_use_minor_sharding_for_major_trivial_input": "true",
    "xla_tpu_relayout_group_size_threshold_for_reduce_scatter": "1",
    "xla_tpu_assign_all_reduce_scatter_layout": "true",
}
# Of 128 MiB. The compiler keeps the rest to prefetch the next operation's operands.
_MORE_VMEM = {"xla_tpu_scoped_vmem_limit_kib": str(96 * 1024)}


@dataclasses.dataclass(frozen=True)
class Generation:
    """The defaults for one kind of chip.

    The blocks do not count on a raised VMEM limit, since a user's own `jax.jit` has none.

    Attributes:
        block: the most tokens in a block of attention, for heads of up to 128.
        packed_block: the same with segment ids, where smaller blocks fit the documents better.
        fused_backward: whether the backward pass is fused where that costs no skipping.
        training_options: the groups of compiler options for a training step.
    """

    block: int = 512
    packed_block: int = 512
    fused_backward: bool = False
    training_options: tuple[Mapping[str, str], ...] = ()


_V4 = Generation(training_options=(_ASYNC_ALL_GATHER,))
_V5E = Generation(1024, 512, True, (_FUSED_ALL_GATHER, _PIPELINED_ALL_REDUCE, _MORE_VMEM))
# On a v5p, libtpu refuses to fuse collectives with computation, and a core has 64 MiB of VMEM.
_V5P = Generation(1024, 512, True, (_UNFUSED_ALL_GATHER, _PIPELINED_ALL_REDUCE))
_V6E = Generation(1024, 1024, True, (*_V5E.training_options, _FUSED_REDUCE_SCATTER))
_BY_DEVICE_KIND = {
    "TPU v4": _V4,
    "TPU v5 lite": _V5E,
    "TPU v5e": _V5E,
    "TPU v5": _V5P,
    "TPU v5p": _V5P,
    "TPU v6 lite": _V6E,
    "TPU v6e": _V6E,
}


def generation(device: AbstractDevice) -> Generation:
    """Returns the defaults for `device`. An unknown one gets modest blocks and no options."""
    return _BY_DEVICE_KIND.get(device.device_kind, Generation())


def compiler_options(job: str, device: AbstractDevice) -> dict[str, str]:
    """Returns the TPU's options for `job`, which are none on any other device.

    An option given to one compilation would override the process's flags. So a group is left out
    if the user has set any of its options in LIBTPU_INIT_ARGS or XLA_FLAGS.
    """
    if job != "training":
        return {}
    flags = " ".join(os.environ.get(name, "") for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS"))
    taken = set(re.findall(r"-(?:no)?(xla_\w+)", flags))
    if "xla_tpu_enable_sparse_core_collective_offload_all_gather" in taken:
        # An all-gather is either offloaded or fused.
        taken |= set(_ASYNC_ALL_GATHER)
    groups = (group for group in generation(device).training_options if taken.isdisjoint(group))
    return {name: value for group in groups for name, value in group.items()}
