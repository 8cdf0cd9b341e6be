"""The public attention functions: they check a call and hand it to a back end."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flaxmodels.attention import backends, reference
from flaxmodels.errors import UserError
from flaxmodels.ops.mask import Spec, Tokens, Window


def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    window: Window | None = None,
    segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    key_positions: ArrayLike | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Computes softmax attention, in memory that is linear in length.

    Args:
        query: [batch, time, heads, head_dim].
        key: [batch, key_time, kv_heads, head_dim]; each serves `heads // kv_heads` query heads.
        value: shaped like `key`.
        window: how far a query sees to its (left, right), inclusive. (128, 128) is a band,
            (4095, 0) a causal window, (None, 0) causal and None global.
        segment_ids: [batch, time]. A query sees the keys with its own id, and 0 is padding, so a
            0/1 attention mask serves as it is. A query that sees no key yields zeros.
        key_segment_ids: [batch, key_time]; by default `segment_ids`.
        positions: [batch, time], the queries' places for the window; by default 0, 1, 2, ...
        key_positions: [batch, key_time]; by default 0, 1, 2, ...
        scale: multiplies the scores; by default `head_dim ** -0.5`.
        soft_cap: scores become `soft_cap * tanh(scores / soft_cap)`.
        dropout_rate: the share of probabilities dropped, drawn from `dropout_rng`.
        dropout_rng: a key, needed when `dropout_rate` is above 0.
        backend: "auto", "reference", "xla", "tpu", "gpu", or one of the GPU's two kernels,
            "hopper" and "cudnn".

    Returns:
        An array with the shape and dtype of `query`.
    """
    if value.shape != key.shape or value.dtype != key.dtype:
        raise UserError(f"value is {_describe(value)}, but key is {_describe(key)}.")
    spec = checked_spec(
        query,
        key,
        window=window,
        segment_ids=segment_ids,
        key_segment_ids=key_segment_ids,
        positions=positions,
        key_positions=key_positions,
        scale=scale,
        soft_cap=soft_cap,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
    )
    return backends.run(backends.choose(backend, query, key, spec), query, key, value, spec)


def attention_weights(query: jax.Array, key: jax.Array, **options: Any) -> jax.Array:
    """Returns the float32 probabilities [batch, heads, time, key_time].

    Args:
        query: [batch, time, heads, head_dim].
        key: [batch, key_time, kv_heads, head_dim].
        **options: those of `attention`, but for `backend`.
    """
    return reference.weights(query, key, checked_spec(query, key, **options))


def checked_spec(
    query: jax.Array,
    key: jax.Array,
    *,
    window: Window | None = None,
    segment_ids: ArrayLike | None = None,
    key_segment_ids: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    key_positions: ArrayLike | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
) -> Spec:
    """Checks `attention`'s options, and returns them as the back ends take them."""
    _check_operands(query, key)
    if window is not None and not (isinstance(window, Sequence) and len(window) == 2):
        raise UserError(f"A window is a pair (left, right) or None, not {window!r}.")
    left, right = (None, None) if window is None else window
    if any(reach is not None and reach < 0 for reach in (left, right)):
        raise UserError(f"A window reaches 0 or more tokens to each side, not {window}.")
    for name, factor in (("scale", scale), ("soft_cap", soft_cap)):
        if factor is not None and not factor > 0:
            raise UserError(f"{name} must be positive or None, not {factor}.")
    if not 0 <= dropout_rate < 1:
        raise UserError(f"dropout_rate must be at least 0 and below 1, not {dropout_rate}.")
    if dropout_rate and dropout_rng is None:
        raise UserError("dropout_rate is above 0, so attention needs dropout_rng.")
    if key_segment_ids is None:
        key_segment_ids = segment_ids
    elif segment_ids is None:
        segment_ids = jnp.ones(query.shape[:2], jnp.int32)

    queries = Tokens(
        _per_token("segment_ids", segment_ids, query), _per_token("positions", positions, query)
    )
    keys = Tokens(
        _per_token("key_segment_ids", key_segment_ids, key),
        _per_token("key_positions", key_positions, key),
    )
    if positions is None and key_positions is None:
        # A limit that no pair of tokens reaches is none, which spares short inputs their masks.
        left = None if left is not None and left >= query.shape[1] - 1 else left
        right = None if right is not None and right >= key.shape[1] - 1 else right
    return Spec(
        queries,
        keys,
        window=(left, right),
        scale=query.shape[-1] ** -0.5 if scale is None else float(scale),
        soft_cap=soft_cap,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng if dropout_rate else None,
    )


def _check_operands(query: jax.Array, key: jax.Array) -> None:
    found = f"query is {_describe(query)} and key is {_describe(key)}"
    if query.ndim != 4 or key.ndim != 4 or 0 in query.shape + key.shape:
        raise UserError(f"Attention takes non-empty [batch, time, heads, head_dim], but {found}.")
    if (query.shape[0], query.shape[3], query.dtype) != (key.shape[0], key.shape[3], key.dtype):
        raise UserError(f"Batch, head_dim and dtype must agree, but {found}.")
    if query.shape[2] % key.shape[2]:
        raise UserError(f"The key heads must divide the query heads, but {found}.")


def _describe(x: jax.Array) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _per_token(name: str, values: ArrayLike | None, operand: jax.Array) -> jax.Array | None:
    if values is None:
        return None
    values = jnp.asarray(values, jnp.int32)
    batch, length = operand.shape[:2]
    if values.shape not in ((batch, length), (1, length)):
        raise UserError(f"{name} must have the shape {(batch, length)}, not {values.shape}.")
    return jnp.broadcast_to(values, (batch, length))
