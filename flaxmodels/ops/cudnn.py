"""cuDNN's fused attention, for the masks that it expresses exactly, on Ampere or later."""

import re
from typing import Any

import jax
import jax.numpy as jnp

from flaxmodels.ops.device import target_device
from flaxmodels.ops.mask import Spec, pad_to_multiple, visible

# cuDNN knows no segments, so they go in as a dense bias: up to this length it is no larger than a
# layer's other activations.
LONGEST_DENSE_MASK = 2048


def unsupported(query: jax.Array, key: jax.Array, spec: Spec) -> str | None:
    """Why cuDNN cannot serve this call, or None if it can."""
    # The cards before Ampere are named Tesla, Quadro, TITAN, GTX or RTX 20x0.
    if not re.match(r"NVIDIA (?!.*(TITAN|GTX|RTX 20\d0$|T\d))", target_device().device_kind):
        return "it needs an NVIDIA GPU from Ampere on"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return "it takes bfloat16 and float16 only"
    if query.shape[-1] % 8 or query.shape[-1] > 128:
        return "it takes head sizes up to 128 in steps of 8 only"
    if spec.soft_cap is not None:
        return "it has no soft-cap"
    if spec.dropout_rate:
        return "its dropout takes no key"
    if (
        _needs_dense_mask(query, key, spec)
        and max(query.shape[1], key.shape[1]) > LONGEST_DENSE_MASK
    ):
        return f"it takes this mask up to {LONGEST_DENSE_MASK} tokens only"
    return None


def attend(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    if _needs_dense_mask(query, key, spec):
        return _with_dense_mask(query, key, value, spec)
    left, right = spec.window
    if right is None:
        return _fused(query, key, value, spec)
    if right == 0:
        window = None if left is None else (left, 0)
        return _fused(query, key, value, spec, is_causal=True, local_window_size=window)
    return _shifted(query, key, value, spec)


def _needs_dense_mask(query: jax.Array, key: jax.Array, spec: Spec) -> bool:
    if spec.keys.segment_ids is not None or spec.has_positions or query.shape[1] == 1:
        return True
    left, right = spec.window
    if left is None and right is None:
        return False
    return right is None or query.shape[1] != key.shape[1]


def _shifted(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    """cuDNN's window looks back only. Queries moved `right` places later look back on the band."""
    batch, length = query.shape[:2]
    left, right = spec.window
    assert right is not None
    query = jnp.pad(query, [(0, 0), (right, 0), (0, 0), (0, 0)])
    key, value = (jnp.pad(x, [(0, 0), (0, right), (0, 0), (0, 0)]) for x in (key, value))
    output = _fused(
        query,
        key,
        value,
        spec,
        is_causal=True,
        local_window_size=None if left is None else (left + right, 0),
        key_value_seq_lengths=jnp.full(batch, length, jnp.int32),
    )
    return output[:, right:]


def _with_dense_mask(query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec) -> jax.Array:
    queries, keys = spec.queries.filled(*query.shape[:2]), spec.keys.filled(*key.shape[:2])
    length = query.shape[1]
    # The backward kernel takes a bias at even lengths only.
    query, key, value, queries, keys = jax.tree.map(
        lambda x: pad_to_multiple(x, 8), (query, key, value, queries, keys)
    )
    mask = visible(queries, keys, spec.window)
    sees_any = mask.any(-1, keepdims=True)
    # A query that sees nothing is shown everything, to stay finite, and is then zeroed.
    output = _fused(query, key, value, spec, mask=(mask | ~sees_any)[:, None])
    return jnp.where(sees_any[..., None], output, 0)[:, :length]


def _fused(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, **mask: Any
) -> jax.Array:
    return jax.nn.dot_product_attention(
        query, key, value, scale=spec.scale, implementation="cudnn", **mask
    )
