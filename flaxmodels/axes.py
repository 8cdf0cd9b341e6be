"""The one table of what each weight's axes mean: for sharding, Muon, conversion and pruning."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flaxmodels.errors import UserError

# From this many values on, a weight that every device held whole would waste real memory.
LARGE_WEIGHT = 2**22


class Axes(NamedTuple):
    """Names the axes that a module's matrix sums over, and those of its result.

    A kernel has the inputs first and an embedding the outputs. A bias or a scale has the outputs
    alone. Any axes before those, such as the layers', have no name. None is an axis that is never
    split or pruned.
    """

    inputs: tuple[str | None, ...]
    outputs: tuple[str | None, ...]


_PLAIN_MATRIX = Axes((None,), (None,))
_LEAVES = ("kernel", "embedding", "bias", "scale")

# By the name of the module, or of a weight that is not one of `_LEAVES`. A program adds its own.
# `embed` is the residual stream, `features` is what a head's last projection reads, and `rotary`
# is a head size that RoPE rotates.
WEIGHT_AXES: dict[str, Axes] = {
    "embed_tokens": Axes(("embed",), ("vocab",)),
    "q_proj": Axes(("embed",), ("heads", "rotary")),
    "k_proj": Axes(("embed",), ("kv_heads", "rotary")),
    "v_proj": Axes(("embed",), ("kv_heads", "head_dim")),
    "o_proj": Axes(("heads", "head_dim"), ("embed",)),
    "q_norm": Axes((), ("rotary",)),
    "k_norm": Axes((), ("rotary",)),
    "gate_proj": Axes(("embed",), ("mlp",)),
    "up_proj": Axes(("embed",), ("mlp",)),
    "down_proj": Axes(("mlp",), ("embed",)),
    "linear1": Axes(("embed",), ("head_mlp",)),
    "linear2": Axes(("head_mlp",), ("features",)),
    "dense": Axes(("embed",), ("features",)),
    "decoder": Axes(("features",), ("vocab",)),
    "classifier": Axes(("features",), (None,)),
    "lora_A": _PLAIN_MATRIX,
    "lora_B": _PLAIN_MATRIX,
}


def module_axes(path: Sequence[str], shape: Sequence[int]) -> Axes:
    """Returns the entry for the array at `path`. A small one without an entry is a plain matrix.

    Args:
        path: the names down to the array, such as ("model", "layers", "mlp", "up_proj", "kernel").
            The parts of a quantized kernel lie one name further down.
        shape: of the array.
    """
    *_, grandparent, parent, name = "", "", "", *path
    module = grandparent if parent in ("kernel", "embedding") else parent
    if module == parent and name not in _LEAVES:
        module = name
    if module in WEIGHT_AXES:
        return WEIGHT_AXES[module]
    if module.endswith("norm"):
        return Axes((), ("features" if grandparent == "head" else "embed",))
    if math.prod(shape) >= LARGE_WEIGHT:
        raise UserError(
            f"The weight {'/'.join(path)} has the shape {list(shape)}, and nothing says how to "
            f"shard it. Add {module!r} to flaxmodels.axes.WEIGHT_AXES."
        )
    return _PLAIN_MATRIX


def weight_axes(path: Sequence[str], shape: Sequence[int]) -> tuple[str | None, ...]:
    """Returns a name, or None, for each axis of the array at `path`. See `module_axes`."""
    inputs, outputs = module_axes(path, shape)
    name = path[-1] if path else ""
    names = {
        "kernel": (*inputs, *outputs),
        "embedding": (*outputs, *inputs),
        "bias": outputs,
        "scale": outputs,
        # A quantized matrix has one axis for its inputs and one for its outputs.
        "values": (*inputs[:1], None, *outputs[:1]),
        "scales": (*inputs[:1], *outputs[:1]),
    }.get(name, (*inputs, *outputs) if name in WEIGHT_AXES else ())
    return ((None,) * len(shape) + names)[len(names) :]
