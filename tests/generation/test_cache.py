"""`past_key_values`: a cached pass equals a full one."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.attention import attention
from flaxmodels.attention.cached import attend_to_stack
from tests.support.helpers import assert_close, to_numpy

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("quick_compile")

IDS = np.random.default_rng(0).integers(6, 35, (5, 44))


@functools.partial(jax.jit, static_argnums=0)
def cached(model, params, ids, mask=None, cache=None):
    return model.apply(
        {"params": params}, ids, mask, past_key_values=cache, use_cache=True, max_cache_len=44
    )


def test_each_steps_logits_equal_a_full_pass_at_and_past_the_window(m, theirs):
    lengths = np.array([3, 7, 8, 9, 20])
    mask = np.arange(44) >= 20 - lengths[:, None]
    expected = to_numpy(theirs(torch.tensor(IDS), torch.tensor(mask).long()).logits)
    output = cached(m.model, m.params, IDS[:, :20], mask[:, :20])
    for column in range(20, 44):
        assert_close(output.logits[:, -1], expected[:, column - 1])
        output = cached(m.model, m.params, IDS[:, column, None], None, output.past_key_values)

    slots = {kind: store.keys.shape[3] for kind, store in output.past_key_values.stores.items()}
    assert slots == {"sliding_attention": 8, "full_attention": 44}
    overflowing = cached(m.model, m.params, IDS[:, :1], None, output.past_key_values)
    assert np.isnan(overflowing.logits).any(axis=(1, 2)).tolist() == [False] * 4 + [True]


def test_a_loaded_models_cache_takes_chunks_with_holes_and_grows(m, theirs):
    rng = np.random.default_rng(0)
    ids, mask = rng.integers(6, 35, (2, 300)), rng.random((2, 300)) < 0.95
    expected = to_numpy(theirs(torch.tensor(ids), torch.tensor(mask).long()).logits)
    cache, capacities = None, []
    for start in (0, 100, 200):
        part = np.s_[:, start : start + 100]
        output = m(ids[part], mask[:, : start + 100], past_key_values=cache, use_cache=True)
        assert_close(to_numpy(output.logits)[mask[part]], expected[part][mask[part]])
        cache = output.past_key_values
        capacities.append(cache.capacity)
    assert capacities == [256, 256, 512] and cache.get_seq_length() == 300
    with pytest.raises(fm.UserError, match="another shape or dtype"):
        m(ids, past_key_values=dataclasses.replace(cache, dtype="float16"))
    with pytest.raises(fm.UserError, match="output_attentions"):
        m(ids, past_key_values=cache, output_attentions=True)
    with pytest.raises(fm.UserError, match="2 rows"):
        m(ids[:1], past_key_values=cache)
    with pytest.raises(fm.UserError, match="With the cache a row has"):
        m(np.ones((2, 8000), int), past_key_values=cache)


@pytest.mark.slow
def test_a_bfloat16_step_errs_as_little_as_a_full_pass(m):
    model = dataclasses.replace(m.model, dtype="bfloat16")
    prompt = cached(model, m.params, IDS[:, :20])
    step = cached(model, m.params, IDS[:, 20:21], None, prompt.past_key_values)
    exact = cached(m.model, m.params, IDS[:, :20], np.ones((5, 20), bool))
    exact_step = cached(m.model, m.params, IDS[:, 20:21], None, exact.past_key_values)
    full_error, step_error = (
        np.std(a.logits - b.logits) for a, b in [(prompt, exact), (step, exact_step)]
    )
    assert 0 < step_error < 2 * full_error < 0.2


def test_a_past_of_none_starts_a_cache_and_says_so(m, theirs, caplog):
    output = m(IDS[:, :11], past_key_values=None, output_attentions=True)
    assert output.past_key_values.get_seq_length() == 11 and "starts a new text" in caplog.text
    expected = theirs(torch.tensor(IDS[:, :11]), output_attentions=True)
    assert_close(output.attentions[2], expected.attentions[2])


def test_a_gpus_padded_row_decodes_alike(m, monkeypatch):
    cache = cached(m.model, m.params, IDS[:1, :20]).past_key_values
    expected = cached(m.model, m.params, IDS[:1, :1], None, cache).logits
    monkeypatch.setattr(
        "flaxmodels.ops.matmul.target_device", lambda: SimpleNamespace(platform="gpu")
    )
    step = jax.jit(lambda *args: cached.__wrapped__(m.model, *args))
    assert_close(step(m.params, IDS[:1, :1], None, cache).logits, expected)


@pytest.mark.parametrize("filled", [5, 128, 129, 300])
def test_a_step_sweeps_just_the_filled_slots(filled):
    rng = np.random.default_rng(filled)
    query = rng.standard_normal((2, 1, 4, 8), np.float32)
    keys, values = rng.standard_normal((2, 3, 2, 2, 300, 8), np.float32)
    options = {"key_segment_ids": np.arange(300) < np.array([[filled], [0]]), "soft_cap": 2.0}
    step = jax.jit(attend_to_stack, static_argnames="soft_cap")
    plain = jax.jit(attention, static_argnames=("soft_cap", "backend"))
    layer = (x[1].swapaxes(1, 2) for x in (keys, values))
    expected = plain(query, *layer, **options, backend="reference")
    assert_close(step(query, keys, values, 1, filled, **options), expected)
