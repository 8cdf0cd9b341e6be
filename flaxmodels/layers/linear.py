"""Projections and embeddings. Weights stay in their stored dtype and are cast where used."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from flaxmodels.matmul import matmul
from flaxmodels.sharding import constrain


def contract(
    x: jax.Array,
    weights: jax.Array,
    axes: int | tuple[int, int],
    dtype: DTypeLike,
    output_dtype: DTypeLike,
) -> jax.Array:
    """`tensordot` of operands rounded to `dtype`; float32 means float32 on every platform."""
    return matmul(functools.partial(jnp.tensordot, axes=axes), x, weights, dtype, output_dtype)


class Dense(nn.Module):
    """Maps the last `input_axes` axes to `features`, which may be several, as heads are."""

    features: tuple[int, ...]
    dtype: DTypeLike
    kernel_init: Initializer
    use_bias: bool = False
    input_axes: int = 1
    output_dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = x.shape[-self.input_axes :] + self.features
        kernel = self.param("kernel", self.kernel_init, shape)
        y = contract(x, kernel, self.input_axes, self.dtype, self.output_dtype or self.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, self.features).astype(y.dtype)
        return y


class Embed(nn.Module):
    """Looks up token ids. As in PyTorch, row `padding_id` starts at zero and gets no gradient."""

    shape: tuple[int, int]
    embedding_init: Initializer
    padding_id: int | None

    def setup(self) -> None:
        def init(key: jax.Array) -> jax.Array:
            table = self.embedding_init(key, self.shape)
            return table if self.padding_id is None else table.at[self.padding_id].set(0)

        self.embedding = self.param("embedding", init)

    def __call__(self, ids: jax.Array) -> jax.Array:
        # A traced id cannot raise, so one outside the vocabulary gives NaN and not another token.
        rows = jnp.asarray(self.embedding).at[ids].get(mode="fill", wrap_negative_indices=False)
        if self.padding_id is None:
            return rows
        is_padding = ids == self.padding_id % self.shape[0]
        return jnp.where(is_padding[..., None], jax.lax.stop_gradient(rows), rows)


class Decoder(nn.Module):
    """Maps [..., hidden] to float32 logits [..., vocab], by its own table or by a tied one."""

    vocab_size: int
    dtype: DTypeLike
    embedding_init: Initializer
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, tied: jax.Array | None) -> jax.Array:
        table = tied
        if table is None:
            table = self.param("embedding", self.embedding_init, (self.vocab_size, x.shape[-1]))
        logits = contract(x, table, (-1, 1), self.dtype, jnp.float32)
        if self.use_bias:
            logits += self.param("bias", nn.initializers.zeros, (self.vocab_size,))
        return constrain(logits, *["batch", *[None] * x.ndim][: x.ndim - 1], "vocab")
