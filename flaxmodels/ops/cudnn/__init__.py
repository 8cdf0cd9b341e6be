"""cuDNN's fused attention, from Ampere on: which calls it takes, and in which form."""

import enum

import jax
import jax.numpy as jnp

from flaxmodels.ops.cudnn import documents, fused, rows
from flaxmodels.ops.device import compute_capability
from flaxmodels.ops.mask import Attend, Spec, band_width

# Up to this length a dense bias is no larger than a layer's other activations.
LONGEST_DENSE_MASK = 2048
# Blocks of queries visit their whole band, which is wasteful once it is as wide as a document.
_WIDEST_BAND = 512
# A packed row has a slot for a document for every so many tokens. Empty slots cost time too.
_TOKENS_PER_SLOT = 512


class Form(enum.Enum):
    """The ways of telling cuDNN a mask."""

    WINDOW = "its own window"
    BIAS = "a dense bias"
    BIAS_IN_WINDOW = "a dense bias, read within its own window"
    BLOCKS = "blocks of queries with their neighbouring keys, and a small bias"
    DOCUMENTS = "a sequence for each document"


def unsupported(query: jax.Array, key: jax.Array, spec: Spec) -> str | None:
    """Returns why cuDNN cannot serve this call, or None if it can."""
    if compute_capability() < (8, 0):
        return "it needs an NVIDIA GPU from Ampere on"
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return "it takes bfloat16 and float16 only"
    if spec.soft_cap is not None:
        # A score modifier could apply the cap, but turns off cuDNN's causal mask and its window.
        return "it has no soft-cap"
    if spec.dropout_rate:
        return "its dropout takes no key"
    if (form := choose_form(query, key, spec)) is None:
        return f"it takes this mask up to {LONGEST_DENSE_MASK} tokens only"
    if not _takes_head_size(query.shape[-1], form):
        return f"it takes no head size of {query.shape[-1]} with this mask on this card"
    return None


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, otherwise: Attend
) -> jax.Array:
    """Serves a supported call. `otherwise` takes the segment ids that cuDNN cannot be told."""
    match choose_form(query, key, spec):
        case Form.WINDOW:
            return rows.in_window(query, key, value, spec)
        case Form.BIAS_IN_WINDOW:
            return rows.with_bias(query, key, value, spec, within=spec.window)
        case Form.BLOCKS:
            return rows.in_blocks(query, key, value, spec)
        case Form.DOCUMENTS:
            return documents.attend(query, key, value, spec, _slots(query, key), otherwise)
        case _:
            return rows.with_bias(query, key, value, spec)


def choose_form(query: jax.Array, key: jax.Array, spec: Spec) -> Form | None:
    """Returns the form that copies and visits least, or None if only a huge bias would serve."""
    length, key_length = query.shape[1], key.shape[1]
    (left, right), width = spec.window, band_width(spec)
    is_global = left is None and right is None
    is_short = max(length, key_length) <= LONGEST_DENSE_MASK
    # cuDNN's masks follow the order of the tokens, and its backward pass refuses a single one.
    is_ordered = not spec.has_positions and length > 1
    has_window = is_ordered and length == key_length and right is not None
    if spec.keys.segment_ids is None and (has_window or (is_ordered and is_global)):
        return Form.WINDOW
    if is_short and has_window and (left is None or fused.version() >= 91002):
        return Form.BIAS_IN_WINDOW
    if width is not None and width <= _WIDEST_BAND and length > _WIDEST_BAND:
        return Form.BLOCKS
    if is_short:
        return Form.BIAS
    if is_ordered and length == key_length and (is_global or right == 0):
        return Form.DOCUMENTS
    return None


def _takes_head_size(size: int, form: Form) -> bool:
    """Returns whether both the forward and the backward kernel take heads of this size."""
    generation = compute_capability()[0]
    if generation == 10 and size == 256:
        # These kernels are Blackwell's newest, and nothing says that they take a bias.
        return fused.version() >= 92300 and form in (Form.WINDOW, Form.DOCUMENTS)
    return size % 8 == 0 and size <= (256 if generation == 9 else 128)


def _slots(query: jax.Array, key: jax.Array) -> int:
    """Returns how many documents of a row cuDNN can be told."""
    # Before 0.11.2, jax may place the keys by the number of query heads. Offsets are int32.
    places_keys = query.shape == key.shape or jax.__version_info__ >= (0, 11, 2)
    is_packable = compute_capability() >= (9, 0) and fused.has_primitives() and query.size < 2**31
    return max(query.shape[1] // _TOKENS_PER_SLOT, 1) if is_packable and places_keys else 1
