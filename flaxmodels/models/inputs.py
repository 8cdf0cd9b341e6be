"""What a transformer is called with: its checks, and what the layers are told of it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from flaxmodels.configs import ModelConfig
from flaxmodels.errors import UserError
from flaxmodels.layers.context import Context
from flaxmodels.layers.rope import rotation
from flaxmodels.layers.segments import number_segments, segment_lengths, segment_positions


def checked_tokens(
    config: ModelConfig, input_ids: ArrayLike | None, inputs_embeds: ArrayLike | None
) -> jax.Array:
    """Returns whichever was given: ids [batch, time], or embeddings [batch, time, hidden]."""
    if (input_ids is None) == (inputs_embeds is None):
        raise UserError("Give either input_ids or inputs_embeds.")
    if input_ids is None:
        x, width = jnp.asarray(inputs_embeds), config.hidden_size
        if x.ndim != 3 or x.shape[2] != width or not x.size:
            raise UserError(f"inputs_embeds must be [batch, time, {width}], not {x.shape}.")
        return x
    ids = jnp.asarray(input_ids)
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(f"input_ids must be integers [batch, time], not {jax.typeof(ids)}.")
    return ids


def check_per_token(tokens: jax.Array, **inputs: ArrayLike | None) -> None:
    """Refuses any of the named `inputs` that does not have a value for each of the `tokens`."""
    batch, length = tokens.shape[:2]
    for name, values in inputs.items():
        allowed = [(batch, length), (1, length)] if name == "position_ids" else [(batch, length)]
        if values is not None and (shape := jnp.asarray(values).shape) not in allowed:
            raise UserError(f"{name} must have the shape {(batch, length)}, not {shape}.")


def own_columns(attention_mask: ArrayLike | None, x: jax.Array) -> jax.Array | None:
    """Returns the part of a mask that is about `x` [batch, time, ...], and not about a cache."""
    return None if attention_mask is None else jnp.asarray(attention_mask)[..., -x.shape[1] :]


def layer_contexts(
    config: ModelConfig,
    length: int,
    attention_mask: ArrayLike | None,
    position_ids: ArrayLike | None,
    segment_ids: ArrayLike | None,
    **settings: Any,
) -> dict[str, Context]:
    """Returns the `Context` of each layer type. `settings` are its further fields."""
    segments = number_segments(attention_mask, segment_ids)
    if position_ids is not None:
        positions = jnp.asarray(position_ids)
    elif segment_ids is not None:
        positions = segment_positions(segment_ids)
    else:
        positions = jnp.arange(length)[None]

    def text_lengths() -> jax.Array:
        if segments is None:
            return positions.max() + 1
        if segment_ids is None:
            return jnp.where(segments > 0, positions, 0).max() + 1
        return segment_lengths(positions, segments)

    def context(layer_type: str) -> Context:
        rope, limit = config.rope(layer_type), config.max_position_embeddings
        tables = rotation(rope, config.head_dim, limit, positions, text_lengths)
        return Context(tables, segments, config.window(layer_type), **settings)

    return {layer_type: context(layer_type) for layer_type in sorted(set(config.layer_types))}
