"""One call of cuDNN's fused attention, with its derivative.

This binds JAX's private primitives. The public function hides the log-sum-exp from remat policies,
takes no packed sequences, computes a mask's gradient under jax 0.10, and fails under `vmap` with a
mask. It still serves where a newer jax has changed the primitives.
"""

import functools
import importlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from flaxmodels.ops.mask import RESIDUALS


class Mask(struct.PyTreeNode):
    """The masks that cuDNN knows. It skips the blocks that any of them but the bias hides.

    Attributes:
        bias: [batch or 1, 1, time, key_time], from `as_bias`.
        lengths: the number of queries and of keys in each row, both [batch], or with `offsets` in
            each sequence, [batch, slots]. Results beyond these lengths are undefined.
        offsets: where each sequence starts in its row, [batch, slots + 1]. An unused slot has -1
            here and in `lengths`. No gradient can be taken of such a call.
        is_causal: whether query i sees no key after key i.
        left: how many keys before key i a causal query sees; None is all.
    """

    bias: jax.Array | None = None
    lengths: tuple[jax.Array, jax.Array] | None = None
    offsets: jax.Array | None = None
    is_causal: bool = struct.field(pytree_node=False, default=False)
    left: int | None = struct.field(pytree_node=False, default=None)


def as_bias(visible: jax.Array, dtype: Any) -> jax.Array:
    """Returns the bias that hides what `visible` [batch, time, key_time] does not show."""
    # These are JAX's own values: cuDNN mishandles lower ones.
    hidden = -(2.0**15) if dtype == jnp.float16 else -(2.0**41)
    return jnp.where(visible, jnp.zeros((), dtype), hidden)[:, None]


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, scale: float
) -> jax.Array:
    """Returns cuDNN's attention. Every query within the lengths must see a key."""
    if has_primitives():
        return _attend(scale, query, key, value, mask)
    query_lengths, key_lengths = mask.lengths or (None, None)
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=None if mask.bias is None else mask.bias == 0,
        scale=scale,
        is_causal=mask.is_causal,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
        local_window_size=None if mask.left is None else (mask.left, 0),
        implementation="cudnn",
    )


def version() -> int:
    """Returns cuDNN's version, such as 91002 for 9.10.2, or 0 if it is unknown."""
    try:
        return _entry().check_cudnn_version()
    except (ImportError, AttributeError, RuntimeError):
        return 0


@functools.cache
def has_primitives() -> bool:
    """Returns whether JAX's primitives take just the arguments that this module gives them."""
    operands = ["query", "key", "value", "bias", "q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets"]
    operands += ["page_table_k", "page_table_v"]
    try:
        entry, settings = _entry(), list(_settings(1.0, Mask()))
        wanted = {
            "fwd": [*operands, *settings, "is_training"],
            "bwd": [*operands, "activation", "fwd_output", "grad_output", *settings],
        }
        for kernel, names in wanted.items():
            found = inspect.signature(getattr(entry, f"_dot_product_attention_{kernel}_impl"))
            if [name for name in found.parameters if name != "score_mod_args"] != names:
                return False
        return all(hasattr(entry, f"_dot_product_attention_{name}_p_wrapper") for name in wanted)
    except (ImportError, AttributeError, KeyError):
        return False


def _entry() -> Any:
    return importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")


def _settings(scale: float, mask: Mask) -> dict[str, Any]:
    entry = _entry()
    kinds = ["PADDING"] * (mask.lengths is not None) + ["CAUSAL"] * mask.is_causal
    settings = {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        # Whether there is a bias, and whether its gradient is wanted.
        "variadic_args": (mask.bias is not None, False),
        "mask_type": entry.MaskType["_".join(kinds) or "NO_MASK"],
        "layout": entry.AttentionLayout.BTNH.value,
        "sliding_window_length": None if mask.left is None else mask.left + 1,
    }
    if "score_mod" in inspect.signature(entry.dot_product_attention).parameters:
        settings["score_mod"] = None
    return settings


def _bind(kernel: str, scale: float, operands: tuple, *results: jax.Array, **more: bool) -> Any:
    """Runs the kernel "fwd" or "bwd" on (query, key, value, mask) and any forward `results`."""

    # JAX's own rule for vmap takes neither a bias that the heads share nor offsets.
    @sequential_vmap
    def run(query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, *results: Any) -> Any:
        masks = mask.bias, *(mask.lengths or (None, None)), mask.offsets, mask.offsets, None, None
        given = (jnp.zeros(0, query.dtype) if x is None else x for x in masks)
        primitive = getattr(_entry(), f"_dot_product_attention_{kernel}_p_wrapper")
        return primitive.bind(query, key, value, *given, *results, **_settings(scale, mask), **more)

    return run(*operands, *results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scale: float, *operands: Any) -> jax.Array:
    return _bind("fwd", scale, operands, is_training=False)[0]


def _forward(scale: float, *operands: Any) -> tuple[jax.Array, Any]:
    results = _bind("fwd", scale, operands, is_training=True)
    output, logsumexp = (checkpoint_name(x, RESIDUALS) for x in results)
    return output, (operands, logsumexp, output)


def _backward(scale: float, residuals: Any, d_output: jax.Array) -> Any:
    return *_bind("bwd", scale, *residuals, d_output), None


_attend.defvjp(_forward, _backward)
