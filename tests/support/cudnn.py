"""Runs cuDNN's attention on the CPU, through a stand-in for its two kernels.

The stand-in replaces the custom calls alone, so all of JAX's code above them runs as it does on a
card. It refuses what JAX or cuDNN's front end refuses, and yields NaN where cuDNN promises nothing.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as entry
from jax.interpreters import mlir

from flaxmodels.ops import cudnn

AMPERE, HOPPER, BLACKWELL = (8, 0), (9, 0), (10, 0)
_CAUSAL = entry.MaskType.CAUSAL, entry.MaskType.PADDING_CAUSAL


@contextlib.contextmanager
def cudnn_kernels(capability=HOPPER, version=92_900):
    """Within this, `backend="cudnn"` runs: on the card if there is one, or else on the stand-in."""
    if jax.default_backend() != "cpu":
        if cudnn.compute_capability() < AMPERE:
            pytest.skip("needs an NVIDIA GPU from Ampere on")
        yield
        return

    def reaches(wanted):
        return capability >= tuple(map(int, wanted.split(".")))

    with (
        mock.patch.object(cudnn, "compute_capability", return_value=capability),
        mock.patch.object(entry, "check_compute_capability", reaches),
        mock.patch.object(entry, "check_cudnn_version", return_value=version),
    ):
        yield


def _check(query, key, value, masks, *, is_training, variadic_args, mask_type, **settings):
    bias, *lengths, query_offsets, _ = (x if x.size else None for x in masks)
    version, layout = entry.check_cudnn_version(), entry.AttentionLayout(settings["layout"])
    has_bias, is_packed = bias is not None, query_offsets is not None
    offsets = query_offsets, query_offsets
    entry.check_layout(query, key, value, bias, *lengths, *offsets, None, None, layout)
    entry.check_is_flash_attention(
        query, key, value, layout.value, version, has_bias, is_training, is_packed
    )
    (batch, length, _, head_dim), key_length = query.shape, key.shape[1]
    assert variadic_args[0] == has_bias and not settings["dropout_rate"]
    assert not has_bias or (bias.dtype == query.dtype and len(bias) in (1, batch))
    assert entry.has_padding(mask_type) == (lengths[0] is not None)
    # The rest is from cudnn_frontend's sdpa_support_surface.h and its backward node.
    assert not is_training or (length, key_length) != (1, 1)
    if settings["sliding_window_length"] is not None:
        assert mask_type in _CAUSAL and settings["sliding_window_length"] > 0
        assert length <= key_length or entry.has_padding(mask_type)
        assert not has_bias or version >= 91_002
    if is_training and head_dim > 128 and entry.check_compute_capability("10.0"):
        assert head_dim == 256 and version >= 92_300 and not variadic_args[1]


def _places(x, lengths, offsets):
    """Returns each token's sequence, or -1 if it lies in none, and its place in that sequence."""
    batch, length, heads, head_dim = x.shape
    lengths = lengths.ravel() if lengths.size else jnp.full(batch, length)
    starts = jnp.arange(batch) * length
    if offsets.size:
        starts = offsets.ravel()[: len(lengths)] // (heads * head_dim)
    place = jnp.arange(batch * length).reshape(batch, length, 1) - starts
    inside = (place >= 0) & (place < lengths)
    return jnp.where(inside.any(-1), inside.argmax(-1), -1), (place * inside).sum(-1)


def _scores(query, key, masks, *, scale, mask_type, sliding_window_length, **_):
    """Returns the scores bnts, and which queries and which keys lie in a sequence."""
    bias, query_lengths, key_lengths, query_offsets, key_offsets = masks
    own, place = _places(query, query_lengths, query_offsets)
    theirs, key_place = _places(key, key_lengths, key_offsets)
    seen, behind = own[..., None] == theirs[:, None], place[..., None] - key_place[:, None]
    if mask_type in _CAUSAL:
        seen &= behind >= 0
    if sliding_window_length is not None:
        seen &= behind < sliding_window_length
    scores = _product("btnh,bsnh->bnts", query, _per_query_head(key, query)) * scale
    scores = scores + bias if bias.size else scores
    return jnp.where((seen & (own >= 0)[..., None])[:, None], scores, -jnp.inf), own, theirs


def _forward(query, key, value, *operands, is_training, **settings):
    masks = operands[:5]
    _check(query, key, value, masks, is_training=is_training, **settings)
    scores, _, _ = _scores(query, key, masks, **settings)
    weights = jax.nn.softmax(scores).astype(query.dtype)
    output = _product("bnts,bsnh->btnh", weights, _per_query_head(value, query))
    # In a packed call the statistics have a row for each sequence. Nothing reads those here.
    assert not (is_training and masks[3].size)
    return [output.astype(query.dtype), jax.nn.logsumexp(scores, -1)][: 1 + is_training]


def _backward(query, key, value, *operands, **settings):
    masks, (logsumexp, output, d_output) = operands[:5], operands[7:]
    _check(query, key, value, masks, is_training=True, **settings)
    scores, own, theirs = _scores(query, key, masks, **settings)
    is_read = (own >= 0)[:, None, :, None]
    weights = jnp.where(is_read, jnp.exp(scores - logsumexp[..., None]), 0)
    mean = _product("btnh,btnh->bnt", output, d_output)[..., None]
    d_weights = _product("btnh,bsnh->bnts", d_output, _per_query_head(value, query))
    d_scores = jnp.where(is_read, weights * (d_weights - mean), 0)
    d_products = (d_scores * settings["scale"]).astype(query.dtype)

    def written(gradient, like, sequence):
        gradient = gradient.reshape(*like.shape[:3], -1, like.shape[3]).sum(3)
        return jnp.where((sequence >= 0)[..., None, None], gradient, jnp.nan).astype(like.dtype)

    gradients = [
        written(_product("bnts,bsnh->btnh", d_products, _per_query_head(key, query)), query, own),
        written(_product("bnts,btnh->bsnh", d_products, query), key, theirs),
        written(_product("bnts,btnh->bsnh", weights.astype(key.dtype), d_output), key, theirs),
    ]
    return gradients + [jnp.full_like(masks[0], jnp.nan)] * settings["variadic_args"][1]


def _per_query_head(x, query):
    return jnp.repeat(x, query.shape[2] // x.shape[2], axis=2)


def _product(subscripts, *operands):
    return jnp.einsum(subscripts, *(x.astype(jnp.float32) for x in operands))


_on_the_cpu = functools.partial(mlir.register_lowering, platform="cpu")
_on_the_cpu(entry._dot_product_attention_fwd_p, mlir.lower_fun(_forward))
_on_the_cpu(entry._dot_product_attention_bwd_p, mlir.lower_fun(_backward))
