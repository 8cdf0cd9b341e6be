"""The fused parts of a layer, with their gradients, on bfloat16 activations [batch, time, ...]."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from flaxmodels.ops.hopper import rowwise
from flaxmodels.ops.hopper.matmul import COLUMNS, DEPTH, ROWS, fused_matmul
from flaxmodels.ops.matmul import PROJECTIONS
from flaxmodels.ops.norm import NORMED, Normalization, invertible
from flaxmodels.ops.per_device import mesh_of, on_each_device
from flaxmodels.sharding import partition_spec

Arrays = Sequence[jax.Array]
Rotate = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# Every tile of rows reads all of the weights, which is quick only while they stay in the L2 cache.
_MOST_WEIGHTS = 12 * 2**20


def _silu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    share = jax.nn.sigmoid(x)
    return share, share * (1 - share)


def _gelu(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A kernel has no erf. This is formula 26.2.17 of Abramowitz and Stegun, good to 1e-7.
    density, t = jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5, 1 / (1 + 0.2316419 * jnp.abs(x))
    series = 0.31938153 + t * (-0.35656378 + t * (1.78147794 + t * (-1.82125598 + t * 1.33027443)))
    tail = density * t * series
    return jnp.where(x < 0, tail, 1 - tail), density


def _gelu_tanh(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    linear, cubic = (2 / math.pi) ** 0.5, (2 / math.pi) ** 0.5 * 0.044715 * x * x
    tanh = jnp.tanh(x * (linear + cubic))
    return 0.5 + 0.5 * tanh, (0.5 - 0.5 * tanh * tanh) * (linear + 3 * cubic)


# Each activation is x times a share. These return that share and its slope, since a kernel cannot
# lower what `jax.jvp` makes.
ACTIVATIONS = {"silu": _silu, "gelu": _gelu, "gelu_pytorch_tanh": _gelu_tanh}


def norm_fits(x: jax.Array) -> bool:
    """Returns whether `norm` takes `x`."""
    width = x.shape[2]
    return (
        _own_tokens(x) % rowwise.ROWS == width % rowwise.WIDTH_STEP == 0 and width <= rowwise.WIDEST
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def norm(normalize: Normalization, x: jax.Array, scale: jax.Array) -> jax.Array:
    """Does what `ops.norm.norm_to_bfloat16` does."""
    return _on_own_rows(rowwise.norm, normalize, [x], [scale])[0]


def _norm_and_saved(normalize: Normalization, x: jax.Array, scale: jax.Array) -> tuple:
    scale = invertible(scale)
    normed, gain = checkpoint_name(_on_own_rows(rowwise.norm, normalize, [x], [scale]), NORMED)
    return normed, (normed, gain, scale)


def _norm_gradients(normalize: Normalization, saved: tuple, d_normed: jax.Array) -> tuple:
    normed, gain, scale = saved
    along, by_column, mean = _on_own_rows(_norm_sums, None, [normed, d_normed], [scale])
    # This is left to XLA, which adds it to the residual stream's gradient in the same pass.
    d_unit = d_normed * scale - normed / scale * along - (mean if normalize.centered else 0)
    return gain * d_unit, by_column.sum((0, 1)) / scale


def _norm_sums(_: None, *operands: jax.Array) -> Arrays:
    by_row, by_column, scaled = rowwise.norm_sums(*operands)
    return by_row / len(by_column), by_column[None], scaled / len(by_column)


norm.defvjp(_norm_and_saved, _norm_gradients)


def projections_fit(x: jax.Array, kernels: Arrays) -> bool:
    """Returns whether `rotated_projections` takes `x` and two kernels [width, heads, head_dim]."""
    return _pair_fits(x, *kernels) and kernels[0].shape[2] in (COLUMNS // 2, COLUMNS)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def rotated_projections(rotate: Rotate, x: jax.Array, kernels: Arrays, tables: Arrays) -> Arrays:
    """Returns `rotate(x @ kernel, cos, sin)` for both kernels. The tables get no gradient."""
    matrices = [lax.collapse(kernel, 1) for kernel in kernels]
    rotated = _on_own_rows(_project_and_rotate, rotate, [x, *_in_whole_blocks(tables, x)], matrices)
    return [y.reshape(*x.shape[:2], *kernels[0].shape[1:]) for y in rotated]


def _project_and_rotate(
    rotate: Rotate, x: jax.Array, cos: jax.Array, sin: jax.Array, *weights: jax.Array
) -> Arrays:
    half = cos.shape[1]

    def epilogue(query: jax.Array, key: jax.Array, table: jax.Array) -> Arrays:
        table = lax.bitcast_convert_type(table, jnp.float16)
        cos, sin = (table[:, at : at + half].astype(jnp.float32) for at in (0, half))
        heads = [slice(at, at + 2 * half) for at in range(0, COLUMNS, 2 * half)]
        return [
            jnp.concatenate([rotate(y[:, head], cos, sin) for head in heads], 1)
            for y in (query, key)
        ]

    # The table has room for 16 bits a value. float16 is 8 times as exact as the result can be.
    table = jnp.pad(jnp.concatenate([cos, sin], 1), [(0, 0), (0, COLUMNS - 2 * half)])
    table = table.astype(jnp.float16).view(x.dtype)
    return fused_matmul(epilogue, x, weights, [table], "rope_matmul")


def _rotated_and_saved(rotate: Rotate, *operands: Any) -> tuple:
    return checkpoint_name(rotated_projections(rotate, *operands), PROJECTIONS), operands


def _rotated_gradients(rotate: Rotate, saved: tuple, d_rotated: Arrays) -> tuple:
    x, kernels, tables = saved
    per_token = [*(lax.collapse(d, 2) for d in d_rotated), *_in_whole_blocks(tables, x)]
    d_products = _on_own_rows(_rotate_back, rotate, per_token, [])
    return *_pull_back(x, kernels, d_products), None


def _rotate_back(rotate: Rotate, *operands: jax.Array) -> Arrays:
    *gradients, cos, sin = operands
    return rowwise.rotate_heads(lambda d, cos, sin: rotate(d, cos, -sin), gradients, cos, sin)


rotated_projections.defvjp(_rotated_and_saved, _rotated_gradients)


def mlp_fits(activation: str, x: jax.Array, kernels: Arrays) -> bool:
    """Returns whether `gated_mlp` takes these arguments."""
    return activation in ACTIVATIONS and _pair_fits(x, *kernels[:2])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def gated_mlp(activation: str, output_dtype: Any, x: jax.Array, kernels: Arrays) -> jax.Array:
    """Returns `(activation(x @ gate) * (x @ up)) @ down`, for the kernels (gate, up, down)."""
    (hidden,) = _on_own_rows(_project_and_gate, (activation, False), [x], kernels[:2])
    return jnp.dot(hidden, kernels[2], preferred_element_type=output_dtype)


def _project_and_gate(how: tuple[str, bool], x: jax.Array, *weights: jax.Array) -> Arrays:
    activation, with_products = how

    def epilogue(gate: jax.Array, up: jax.Array) -> Arrays:
        hidden = gate * ACTIVATIONS[activation](gate)[0] * up
        return [gate, up, hidden] if with_products else [hidden]

    return fused_matmul(epilogue, x, weights, [], "gate_matmul")


def _mlp_and_saved(activation: str, output_dtype: Any, x: jax.Array, kernels: Arrays) -> tuple:
    results = _on_own_rows(_project_and_gate, (activation, True), [x], kernels[:2])
    gate, up, hidden = checkpoint_name(results, PROJECTIONS)
    output = jnp.dot(hidden, kernels[2], preferred_element_type=output_dtype)
    return output, (x, kernels, gate, up, hidden)


def _mlp_gradients(activation: str, _: Any, saved: tuple, d_output: jax.Array) -> tuple:
    x, kernels, gate, up, hidden = saved
    d_output = d_output.astype(x.dtype)
    d_products = _on_own_rows(_gate_gradients, activation, [d_output, gate, up], [kernels[2].T])
    d_x, d_kernels = _pull_back(x, kernels[:2], d_products)
    return d_x, [*d_kernels, *_pull_back(hidden, kernels[2:], [d_output])[1]]


def _gate_gradients(activation: str, d_output: jax.Array, *operands: jax.Array) -> Arrays:
    def epilogue(d_hidden: jax.Array, gate: jax.Array, up: jax.Array) -> Arrays:
        gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
        share, slope = ACTIVATIONS[activation](gate)
        return [d_hidden * up * (share + gate * slope), d_hidden * gate * share]

    return fused_matmul(epilogue, d_output, operands[2:], operands[:2], "gate_backward_matmul")


gated_mlp.defvjp(_mlp_and_saved, _mlp_gradients)


def _pair_fits(x: jax.Array, first: jax.Array, second: jax.Array) -> bool:
    width = x.shape[2]
    return (
        first.shape == second.shape
        and _own_tokens(x) % ROWS == width % DEPTH == first.size // width % COLUMNS == 0
        and first.size + second.size <= _MOST_WEIGHTS
    )


def _own_tokens(x: jax.Array) -> int:
    """Returns how many tokens of `x` each device has."""
    mesh = mesh_of(x)
    (axes,) = partition_spec(("batch",), x.shape, mesh)
    return len(x) * x.shape[1] // math.prod(mesh.shape[name] for name in jax.tree.leaves(axes))


def _in_whole_blocks(tables: Arrays, x: jax.Array) -> Arrays:
    """The kernels repeat the tables of a single row only if those end with a block."""
    rows = len(x) if x.shape[1] % ROWS else len(tables[0])
    return [jnp.broadcast_to(table, (rows, *table.shape[1:])) for table in tables]


def _pull_back(x: jax.Array, kernels: Arrays, d_products: Arrays) -> tuple[jax.Array, Arrays]:
    """Returns the gradients of `x` and of the kernels, from those of their flat products."""

    def products(x: jax.Array, kernels: Arrays) -> Arrays:
        return [x @ lax.collapse(kernel, 1) for kernel in kernels]

    # The compiler drops this second forward pass, since only its transpose is used.
    return jax.vjp(products, x, kernels)[1](list(d_products))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_own_rows(
    kernel: Callable[..., Arrays], setting: Any, per_token: Arrays, weights: Arrays
) -> list[jax.Array]:
    """Calls `kernel(setting, *rows, *weights)` on each device, with its own tokens as rows.

    The arrays `per_token` are [batch or 1, time, any]. A result with a row for each token comes
    back as [batch, time, any], and one with a single row as [devices, 1, any]. Under `jit`, all
    layers share one trace of the kernel.
    """
    mesh = mesh_of(per_token[0])

    def on_one_device(per_token: Arrays, weights: Arrays) -> list[jax.Array]:
        rows = [lax.collapse(x, 0, 2) for x in per_token]
        return [
            y.reshape(*per_token[0].shape[:2], -1) if len(y) == len(rows[0]) else y[None]
            for y in kernel(setting, *rows, *weights)
        ]

    specs = [partition_spec(("batch",), x.shape, mesh) for x in per_token]
    on_all = on_each_device(on_one_device, mesh, (specs, PartitionSpec()), specs[0])
    return on_all(list(per_token), weights)
