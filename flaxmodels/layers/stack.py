"""The layer stack: a scan over the repeating pattern of layer types, with the rest unrolled."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.core.scope import subtract_filters

from flaxmodels.errors import UserError
from flaxmodels.layers.cache import KeysAndValues
from flaxmodels.layers.context import Aux, Context, Contexts
from flaxmodels.ops.mask import RESIDUALS
from flaxmodels.ops.matmul import PROJECTIONS
from flaxmodels.ops.norm import NORMED
from flaxmodels.sharding import constrain

_policies = jax.checkpoint_policies

# What a layer keeps for the backward pass beside its input, from least to most.
REMAT_POLICIES: dict[str, Callable[..., bool]] = {
    "full": _policies.nothing_saveable,
    "save_attention": _policies.save_only_these_names(RESIDUALS),
    "save_matmuls": _policies.save_from_both_policies(
        _policies.save_only_these_names(RESIDUALS, PROJECTIONS, NORMED),
        _policies.dots_with_no_batch_dims_saveable,
    ),
}


def with_remat(layer: type[nn.Module], remat: str | None) -> Any:
    """Returns the layer class under one of the `REMAT_POLICIES`; None keeps every activation."""
    if remat is None:
        return layer
    if remat not in REMAT_POLICIES:
        raise UserError(f"remat is None or one of {', '.join(REMAT_POLICIES)}, not {remat!r}.")
    return nn.remat(layer, policy=REMAT_POLICIES[remat])


class StackAux(NamedTuple):
    """What the layers reported: each one's input and attention if asked, and any new caches."""

    inputs: tuple[jax.Array, ...] = ()
    probabilities: tuple[jax.Array, ...] = ()
    caches: Mapping[str, KeysAndValues] = MappingProxyType({})  # By layer type.

    def after(self, x: jax.Array, aux: Aux) -> "StackAux":
        """Puts in front a layer outside the stack, which took `x` and reported `aux`."""
        probabilities: Any = (aux.probabilities, *self.probabilities)
        return StackAux((x, *self.inputs), probabilities, self.caches)


class LayerStack(nn.Module):
    """Runs a layer for each of `layer_types`. Its variables are a layer's, with a leading axis.

    `new_layer` builds a module that maps (x, Context) to (x, Aux). Each layer gets its own part of
    every collection and its own split of every key, and what it sows or changes comes out stacked.

    This is not `nn.scan`, which needs equal steps: a layer's window is static, so the scan is over
    a group of layers, and the parameter tree stays the same whatever the pattern of layer types.
    """

    new_layer: Callable[..., nn.Module]
    layer_types: Sequence[str]
    unroll: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, contexts: Contexts) -> tuple[jax.Array, StackAux]:
        types, depth = self.layer_types, len(self.layer_types)
        if depth == 0:
            return x, StackAux()
        assert self.scope is not None
        layer = self.new_layer(parent=None)
        rngs = {name: jax.random.split(self.make_rng(name), depth) for name in self.scope.rngs}
        is_new = self.is_initializing() and not self.variables.get("params")
        created = self._initialize(layer, rngs, x, contexts[types[0]]) if is_new else ()
        # Linen notes the stack's own calls among the intermediates, so those only come out.
        variables = {name: x for name, x in self.variables.items() if name != "intermediates"}
        if {len(leaf) for leaf in jax.tree.leaves(variables.get("params"))} != {depth}:
            raise UserError(f"The params under {'/'.join(self.path)} must stack {depth} layers.")
        mutable = subtract_filters(self.scope.mutable, "params") or []

        def step(layer_type: str, carry: Any, inputs: Any) -> tuple[Any, Any]:
            (x, caches), (own, rngs), context = carry, inputs, contexts[layer_type]
            if context.cache:
                index, place = own
                own = jax.tree.map(
                    lambda x: jax.lax.dynamic_index_in_dim(x, index, 0, False), variables
                )
                access = dataclasses.replace(context.cache, store=caches[layer_type], layer=place)
                context = dataclasses.replace(context, cache=access)
            (y, aux), changed = layer.apply(own, x, context, rngs=rngs, mutable=mutable)
            caches = caches | {layer_type: aux.cache} if context.cache else caches
            reported = x if context.output_hidden_states else None, aux.probabilities
            return (constrain(y, "batch", "time", None), caches), (reported, changed)

        # The cache is carried whole and updated in place: as a scan's output it would be copied.
        caches = {kind: each.cache.store for kind, each in contexts.items() if each.cache}
        # A scan's inputs suit gradients, but inside the decode loop they are copied for each token.
        # There, layers take their weights straight from the stack.
        places = [(index, types[:index].count(kind)) for index, kind in enumerate(types)]
        per_layer = tuple(np.array(places, np.uint32).T) if caches else variables
        (x, caches), (reported, changed) = scan_layers(
            step, (x, caches), (per_layer, rngs), types, self.unroll
        )
        self._put({name: values for name, values in changed.items() if name not in created})
        inputs, probabilities = zip(
            *(_pick(reported, index) for index in range(depth)), strict=True
        )
        return x, StackAux(inputs, probabilities, caches)

    def _initialize(self, layer: nn.Module, rngs: Any, x: jax.Array, context: Context) -> list[str]:
        """Creates all layers' variables, and returns the names of their collections."""
        context = dataclasses.replace(context, backend="reference", deterministic=True, cache=None)
        # Under jit the forward pass that `init` traces is never run.
        variables = jax.jit(jax.vmap(layer.init, in_axes=(0, None, None)))(rngs, x, context)
        self._put(variables)
        return list(variables)

    def _put(self, variables: Any) -> None:
        for collection, subtrees in variables.items():
            for name, subtree in subtrees.items() if self.is_mutable_collection(collection) else ():
                self.put_variable(collection, name, subtree)


class Pattern(NamedTuple):
    """From layer `start`, a group of `period` layer types comes `repeats` times."""

    start: int
    period: int
    repeats: int


def find_pattern(layer_types: Sequence[str]) -> Pattern:
    """Returns the repetition that leaves the fewest layers to compile."""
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
    """Scans like `lax.scan`, but `step(layer_type, carry, input)` knows each layer's type."""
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
