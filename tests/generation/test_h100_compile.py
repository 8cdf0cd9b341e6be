"""Gemma 2 through the real GPU compiler, with no GPU: it must fit, and copy nothing large."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import flaxmodels as fm
from flaxmodels.generation import GenerationConfig, steps
from flaxmodels.generation.sampling import Sampler
from flaxmodels.models import param_shapes
from flaxmodels.ops import compiler
from flaxmodels.sharding import make_mesh, param_shardings
from tests.support.checkpoints import abstract_params
from tests.support.h100 import absent_h100s

pytestmark = pytest.mark.slow

GEMMA_27B = fm.Gemma2Config(
    num_hidden_layers=46,
    hidden_size=4608,
    intermediate_size=36_864,
    num_attention_heads=32,
    num_key_value_heads=16,
    head_dim=128,
    query_pre_attn_scalar=144,
)
CONTEXT, CHUNK = 8192, 512
# What JAX takes of an 80 GB card by default.
USABLE = 0.75 * 80e9


def footprint(program):
    memory = program.memory_analysis()
    used = sum(getattr(memory, f"{kind}_size_in_bytes") for kind in ("argument", "output", "temp"))
    return used - memory.alias_size_in_bytes


@pytest.mark.parametrize(
    ("cards", "quantize", "batch"), [(8, None, 1), (8, None, 16), (1, "int4", 4)]
)
def test_27b_generates_at_full_context(cards, quantize, batch):
    mesh = make_mesh(tensor=cards, devices=absent_h100s(cards))
    model = fm.Gemma2ForCausalLM(GEMMA_27B, jnp.bfloat16, "gpu")
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, model.dtype), param_shapes(model))
    params = abstract_params(params, "causal-lm", quantize) if quantize else params
    whole, by_heads = (
        NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], [None, None, "tensor"])
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        cache = jax.eval_shape(lambda: fm.KVCache.empty(GEMMA_27B, model.dtype, batch, CONTEXT))
    cache_shardings = jax.tree.map(lambda x: by_heads if x.ndim == 5 else whole, cache)

    def compiled(function, *others):
        shardings = param_shardings(params, mesh), cache_shardings, *[whole] * len(others)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jitted = jax.jit(function, in_shardings=shardings, donate_argnums=1)
            options = compiler.options("inference", mesh.abstract_mesh.abstract_device)
            return jitted.lower(params, cache, *others).compile(options)

    ids = np.ones((batch, CHUNK), np.int32)
    prefill = compiled(lambda p, c, *x: steps.prefill(model, CONTEXT, p, c, None, *x), ids, ids > 0)
    settings = GenerationConfig(do_sample=True, top_p=0.9, eos_token_id=(1, 107))
    sampler = Sampler.of(settings, np.zeros((batch, 2), np.uint32))
    progress = steps.DecodeState(ids[:, 0], ids[:, 0], None, np.int32(1))
    decode = compiled(lambda p, c, s, *x: steps.decode(model, p, s, c, *x), sampler, progress, 8)

    scratch = decode.memory_analysis().temp_size_in_bytes
    print(f"GB: prefill {footprint(prefill) / 1e9}, decode {footprint(decode) / 1e9}, {scratch=}")
    assert max(footprint(prefill), footprint(decode)) < USABLE
    # A step neither copies the cache nor gathers weights or keys from other cards.
    assert scratch < sum(x.size * 2 for x in jax.tree.leaves(cache.stores)) / cards / 8
    if batch == 1:
        # No matrix of an MLP is copied out of its stack.
        assert scratch < 2 * GEMMA_27B.hidden_size * GEMMA_27B.intermediate_size / cards
    gathers = re.findall(r"\[([\d,]+)\]\S*\)? all-(?:gather|to-all)", decode.as_text())
    assert all(math.prod(map(int, shape.split(","))) <= batch * 256_000 for shape in gathers)


@pytest.mark.parametrize("rows", [1, 2, 16, 64])
def test_a_step_reads_weights_and_cache_in_place(rows):
    absent_h100s(1)
    from benchmarks.estimate import costs, programs

    # The smallest matrix has 2304 × 1024 weights, and a layer 4 × 1024 × 256 keys for each row.
    smallest = min(2304 * 1024, rows * 4 * 1024 * 256)
    for kind, label, _ in costs.costs(programs.decoding(rows).as_text()):
        # A scatter writes the new keys into the cache, and its result is that very buffer.
        if kind == "rest" and "scatter" not in label:
            shapes = [[int(n) for n in x.split(",")] for x in re.findall(r"\[([\d,]+)\]", label)]
            assert all(
                math.prod(x) < smallest or (x[0] == rows and x[-1] == 256_000) for x in shapes
            ), label
