"""The layer stack: a scan over the repeating pattern of layer types, with the rest unrolled."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from flaxmodels.errors import UserError
from flaxmodels.layers.cache import Store
from flaxmodels.layers.context import Context, Record
from flaxmodels.ops.mask import RESIDUALS
from flaxmodels.ops.matmul import PROJECTIONS
from flaxmodels.ops.norm import NORMED
from flaxmodels.sharding import constrain

_policies = jax.checkpoint_policies
_SOWN = "intermediates"

# What a layer keeps for the backward pass beside its input, from least to most.
REMAT_POLICIES: dict[str, Callable[..., bool]] = {
    "full": _policies.nothing_saveable,
    "save_attention": _policies.save_only_these_names(RESIDUALS),
    "save_matmuls": _policies.save_from_both_policies(
        _policies.save_only_these_names(RESIDUALS, PROJECTIONS, NORMED),
        _policies.dots_with_no_batch_dims_saveable,
    ),
}


def rematerialised(layer: type[nn.Module], remat: str | None) -> Any:
    """The layer class under one of the `REMAT_POLICIES`; None keeps every activation."""
    if remat is None:
        return layer
    if remat not in REMAT_POLICIES:
        raise UserError(f"remat is None or one of {', '.join(REMAT_POLICIES)}, not {remat!r}.")
    return nn.remat(layer, policy=REMAT_POLICIES[remat])


class StackOutput(NamedTuple):
    """The last layer's output, each layer's record, and any cache's stores by layer type."""

    x: jax.Array
    records: list[Record]
    stores: dict[str, Store]


class LayerStack(nn.Module):
    """Runs a layer for each of `layer_types`. Its parameters are a layer's, with a leading axis.

    `new_layer` builds a module that maps (x, Context) to (x, Record). What it sows into
    "intermediates" comes out with a leading layer axis too.
    """

    new_layer: Callable[..., nn.Module]
    layer_types: Sequence[str]
    unroll: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, contexts: Mapping[str, Context]) -> StackOutput:
        depth = len(self.layer_types)
        if depth == 0:
            return StackOutput(x, [], {})
        layer = self.new_layer(parent=None)
        if self.is_initializing() and not self.variables.get("params"):
            self._initialise(layer, x, contexts[self.layer_types[0]])
        params = self.variables.get("params", {})
        if {len(leaf) for leaf in jax.tree.leaves(params)} != {depth}:
            raise UserError(f"The params under {'/'.join(self.path)} must stack {depth} layers.")
        rngs = {}
        if self.has_rng("dropout"):
            rngs["dropout"] = jax.random.split(self.make_rng("dropout"), depth)

        mutable = [_SOWN] if self.is_mutable_collection(_SOWN) else []

        # The cache is carried whole and updated in place: as a scan's output it would be copied.
        stores = {kind: each.cache.store for kind, each in contexts.items() if each.cache}
        types = self.layer_types
        places = [(index, types[:index].count(kind)) for index, kind in enumerate(types)]

        def step(layer_type: str, carry: Any, inputs: Any) -> tuple[Any, Any]:
            (x, stores), (own, rngs), context = carry, inputs, contexts[layer_type]
            if context.cache:
                index, place = own
                own = jax.tree.map(
                    lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), params
                )
                access = dataclasses.replace(context.cache, store=stores[layer_type], layer=place)
                context = dataclasses.replace(context, cache=access)
            (x, record), sown = layer.apply({"params": own}, x, context, rngs=rngs, mutable=mutable)
            if context.cache:
                stores, record = stores | {layer_type: record.store}, record._replace(store=None)
            return (constrain(x, "batch", "time", None), stores), (record, sown.get(_SOWN, {}))

        # A scan's inputs suit gradients, but inside the decode loop they are copied for each token.
        # There, layers take their weights straight from the stack.
        per_layer = tuple(np.array(places, np.uint32).T) if stores else params
        (x, stores), (records, sown) = scan_layers(
            step, (x, stores), (per_layer, rngs), types, self.unroll
        )
        for name, stacked in sown.items():
            self.put_variable(_SOWN, name, stacked)
        return StackOutput(x, [_pick(records, index) for index in range(depth)], stores)

    def _initialise(self, layer: nn.Module, x: jax.Array, context: Context) -> None:
        keys = jax.random.split(self.make_rng("params"), len(self.layer_types))
        context = dataclasses.replace(context, backend="reference", deterministic=True, cache=None)
        # Under jit the forward pass that `init` traces is never run.
        init = jax.jit(jax.vmap(layer.init, in_axes=(0, None, None)))
        for name, subtree in init(keys, x, context)["params"].items():
            self.put_variable("params", name, subtree)


class Pattern(NamedTuple):
    """From layer `start`, a group of `period` layer types comes `repeats` times."""

    start: int
    period: int
    repeats: int


def find_pattern(layer_types: Sequence[str]) -> Pattern:
    """The repetition that leaves the fewest layers to compile."""
    depth = len(layer_types)
    best = Pattern(0, depth, 1)
    for period, start in itertools.product(range(1, depth // 2 + 1), range(depth)):
        stop = start + period
        while stop < depth and layer_types[stop] == layer_types[stop - period]:
            stop += 1
        repeats = (stop - start) // period
        if period * (repeats - 1) > best.period * (best.repeats - 1):
            best = Pattern(start, period, repeats)
    return best


def scan_layers(
    step: Callable[[str, Any, Any], tuple[Any, Any]],
    carry: Any,
    inputs: Any,
    layer_types: Sequence[str],
    unroll: bool = False,
) -> tuple[Any, Any]:
    """Like `lax.scan` over the layers, but `step(layer_type, carry, input)` knows its type."""
    start, period, repeats = find_pattern(layer_types)
    stop = start + period * repeats

    def unrolled(types: Sequence[str], carry: Any, inputs: Any) -> tuple[Any, Any]:
        outputs = []
        for index, layer_type in enumerate(types):
            carry, output = step(layer_type, carry, _pick(inputs, index))
            outputs.append(output)
        return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *outputs)

    def scanned(types: Sequence[str], carry: Any, inputs: Any) -> tuple[Any, Any]:
        groups = jax.tree.map(lambda x: x.reshape(repeats, period, *x.shape[1:]), inputs)
        carry, outputs = jax.lax.scan(
            lambda *args: unrolled(types[:period], *args), carry, groups, unroll=unroll
        )
        return carry, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), outputs)

    parts = []
    for run, span in [
        (unrolled, slice(0, start)),
        (scanned, slice(start, stop)),
        (unrolled, slice(stop, None)),
    ]:
        if layer_types[span]:
            carry, outputs = run(layer_types[span], carry, _pick(inputs, span))
            parts.append(outputs)
    return carry, jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


def _pick(stacked: Any, layers: int | slice) -> Any:
    return jax.tree.map(lambda x: x[layers], stacked)
