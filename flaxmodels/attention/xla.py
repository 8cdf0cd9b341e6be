"""Flash attention in plain XLA: tiles of scores, each formed only where the mask reaches.

A tile is a block of queries. It meets the keys that it may see in chunks, with a running softmax;
a narrow band is one chunk. The backward pass forms the scores again, so nothing outlives a tile
but the output and two numbers for each query. `sweep` and `lanes` are two orders for that work.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from flaxmodels.attention.lanes import Lanes
from flaxmodels.attention.sweep import Sweep
from flaxmodels.attention.tiling import Tiling, choose_tiling
from flaxmodels.ops import per_device
from flaxmodels.ops.mask import RESIDUALS, Spec, pad_to_multiple


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec, tiling: Tiling | None = None
) -> jax.Array:
    """Attends on each device's own rows and heads, with `tiling` or else the platform's."""
    if (rng := spec.dropout_rng) is not None:
        # With a key for each row and head, no two devices drop alike.
        rng = (
            rng if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(rng)
        )
        spec = spec.replace(dropout_rng=jax.random.split(rng, (len(query), query.shape[2])))
    mesh = per_device.mesh_of(query)
    devices = math.prod(mesh.shape[name] for name in per_device.splitting_axes(mesh))
    if (devices > 1 or mesh.explicit_axes) and per_device.knows_shares(mesh):
        own = functools.partial(_attend_in_tiles, tiling, 1)
        return per_device.attend_on_each_device(own, query, key, value, spec)
    return _attend_in_tiles(tiling, devices, query, key, value, spec)


def _attend_in_tiles(
    tiling: Tiling | None,
    devices: int,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    spec: Spec,
) -> jax.Array:
    tiling = tiling or choose_tiling(query.shape, key.shape, spec, devices)
    batch, length, _, head_dim = query.shape
    grouped = query.reshape(batch, length, key.shape[2], -1, head_dim)
    return _attend(tiling, grouped, key, value, spec).reshape(query.shape)


def _loops(tiling: Tiling, query: jax.Array, key: jax.Array, spec: Spec) -> Sweep | Lanes:
    return (Sweep if tiling.lanes is None else Lanes)(tiling, query, key, spec)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tiling: Tiling, *operands: Any) -> jax.Array:
    return _forward(tiling, *operands)[0]


def _forward(
    tiling: Tiling, query: jax.Array, key: jax.Array, value: jax.Array, spec: Spec
) -> tuple[jax.Array, Any]:
    results = _loops(tiling, query, key, spec).forward(value)
    output, row_max, inverse_sum = (
        checkpoint_name(x[:, : query.shape[1]], RESIDUALS) for x in results
    )
    return output, ((query, key, value, spec), output, row_max, inverse_sum)


def _backward(tiling: Tiling, residuals: Any, d_output: jax.Array) -> Any:
    (query, key, value, spec), output, row_max, inverse_sum = residuals
    # Softmax subtracts from each probability's gradient their mean, which is output · d_output.
    mean = jnp.sum(output.astype(jnp.float32) * d_output, axis=-1, keepdims=True)
    per_query = [pad_to_multiple(x, tiling.queries) for x in (d_output, row_max, inverse_sum, mean)]
    gradients = _loops(tiling, query, key, spec).backward(value, per_query)
    d_query, d_key, d_value = (x.astype(query.dtype) for x in gradients)
    return d_query[:, : query.shape[1]], d_key, d_value, None


_attend.defvjp(_forward, _backward)
