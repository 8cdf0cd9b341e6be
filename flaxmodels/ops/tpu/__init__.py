"""Splash attention, JAX's Pallas kernel for TPUs, on one device's share of a call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from flaxmodels.ops.mask import RESIDUALS, Spec, Window, pad_to_multiple, unmatched_padding

_BLOCKS = (512, 256, 128)
# A sink with this score takes no weight from real keys, and all of it from hidden ones, which
# splash scores far lower still. So a query that sees no key yields zeros, and no gradient.
_SINK = -1e30


def unsupported(query: jax.Array, key: jax.Array, spec: Spec) -> str | None:
    """Why splash cannot serve the call, if it cannot."""
    if query.dtype != jnp.bfloat16:
        return f"it multiplies in bfloat16, not {query.dtype}"
    if query.shape[3] not in (64, 128, 256):
        return f"it takes head sizes of 64, 128 and 256, not {query.shape[3]}"
    if spec.dropout_rng is not None:
        return "it has no dropout"
    if spec.has_positions:
        return "its window follows the order of the tokens, not given positions"
    return None


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, *, interpret: bool = False
) -> jax.Array:
    batch, length, heads, _ = query.shape
    key_length = key.shape[1]
    block = block_size(min(length, key_length), spec.window)
    pad = functools.partial(pad_to_multiple, multiple=block)

    segment_ids = None
    if spec.keys.segment_ids is not None or key_length % block:
        filled = spec.queries.filled(batch, length), spec.keys.filled(batch, key_length)
        own, theirs = (tokens.segment_ids for tokens in jax.tree.map(pad, filled))
        segment_ids = splash.SegmentIds(unmatched_padding(own), theirs)
    scaled = (query.astype(jnp.float32) * spec.scale).astype(query.dtype)
    query, key, value = (pad(x).swapaxes(1, 2) for x in (scaled, key, value))

    mask = _mask((query.shape[2], key.shape[2]), spec.window)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
        ),
        attn_logits_soft_cap=spec.soft_cap,
        residual_checkpoint_name=RESIDUALS,
        interpret=interpret,
    )
    kernel = functools.partial(kernel, sinks=jnp.full(heads, _SINK, jnp.float32))
    return jax.vmap(kernel)(query, key, value, segment_ids).swapaxes(1, 2)[:, :length]


def block_size(length: int, window: Window) -> int:
    """The largest block that is at most half of the band, and pads the length by under 1/8."""
    left, right = window
    width = float("inf") if left is None or right is None else left + right
    fitting = (size for size in _BLOCKS if 2 * size <= width and -length % size < length / 8)
    return next(fitting, _BLOCKS[-1])


def _mask(shape: tuple[int, int], window: Window) -> splash.Mask:
    return splash.FullMask(shape) if window == (None, None) else _Band(shape, window, offset=0)


class _Band(splash.LocalMask):
    """A `LocalMask` that is quick to survey: splash reads every block of it, several times."""

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
        left, right = self.window_size
        # A block depends only on its distance from the diagonal, and all far ones are alike.
        ahead = columns.start - rows.start
        ahead = min(max(ahead, -(left or 0) - len(columns)), (right or 0) + len(rows))
        return _band_block(len(rows), len(columns), ahead, self.window_size)


@functools.lru_cache(maxsize=64)
def _band_block(rows: int, columns: int, ahead: int, window: Window) -> np.ndarray:
    return splash.LocalMask((rows, columns), window, offset=-ahead)[:, :]
