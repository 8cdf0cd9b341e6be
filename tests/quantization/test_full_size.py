"""Quantization on trained weights, beside public schemes, and at the size of Gemma 2 9B."""

import json

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.configs import config_from_dict
from flaxmodels.convert.names import TABLES
from flaxmodels.convert.pytorch import export_tensors
from flaxmodels.convert.stored import flatten
from flaxmodels.loading.accounting import flat_shapes
from tests.support.checkpoints import published
from tests.support.helpers import assert_close

pytestmark = pytest.mark.slow

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_perplexity_holds_in_int8_and_is_no_worse_than_public_schemes_in_int4(shared, tmp_path):
    torch, gguf = pytest.importorskip("torch"), pytest.importorskip("gguf")
    nf4 = pytest.importorskip("bitsandbytes.functional")
    text = (shared / "data" / "wikitext2" / "wiki.test.raw").read_text()[:50_000]
    (tmp_path / "text.txt").write_text(text)
    plain = fm.load(published(SMOL_LM), dtype="float32")

    def perplexity(m):
        return fm.evaluate(m, "perplexity", tmp_path / "text.txt", max_length=512)["perplexity"]

    def rounded(body, table):
        flat = flatten(plain.params, "causal-lm")
        state = {
            name: (table if "embed" in name else body)(x) if x.ndim == 2 else x
            for name, x in export_tensors(flat, TABLES["llama"], "causal-lm")
        }
        m = fm.load(state, config=plain.config)
        return fm.LoadedModel(m.model, m.params, plain.tokenizer)

    def by_gguf(kind):
        kind = gguf.GGMLQuantizationType[kind]
        return lambda x: gguf.dequantize(gguf.quantize(x, kind), kind)

    def by_nf4(x):
        return nf4.dequantize_4bit(*nf4.quantize_4bit(torch.tensor(x), quant_type="nf4")).numpy()

    found = {
        "float32": perplexity(plain),
        **{s: perplexity(fm.load(SMOL_LM, dtype="float32", quantize=s)) for s in ("int8", "int4")},
        "NF4": perplexity(rounded(by_nf4, by_nf4)),
        "Q4_0": perplexity(rounded(by_gguf("Q4_0"), by_gguf("Q4_0"))),
        "Q4_0, embeddings in Q8_0": perplexity(rounded(by_gguf("Q4_0"), by_gguf("Q8_0"))),
    }
    print(found)
    assert found["int8"] < 1.01 * found["float32"]
    assert found["int4"] <= min(found["NF4"], found["Q4_0"])


def test_gemma_2_9b_generates_in_int4(shared):
    settings = json.loads((shared / "reference/configs/gemma-2-9b/config.json").read_text())
    config = config_from_dict(settings)
    # Every tensor is a view of the same random row, sliding along it, so none takes memory.
    noise = np.random.default_rng(0).normal(0, 0.02, 2**19).astype(jax.numpy.bfloat16)
    shapes = flat_shapes(config, "causal-lm")
    blank = {path: np.broadcast_to(np.int8(0), shape) for path, shape in shapes.items()}
    state = {
        name: np.lib.stride_tricks.sliding_window_view(noise, x.shape[-1])[: len(x)]
        if x.ndim == 2
        else noise[: len(x)]
        for name, x in export_tensors(blank, TABLES["gemma2"], "causal-lm")
    }
    m = fm.load(state, config=config, quantize="int4")
    held = sum(x.nbytes for x in jax.tree.leaves(m.params))
    assert m.num_parameters == 9_241_705_984 and held < 0.29 * 2 * m.num_parameters

    ids = m.generate([[2, 100, 200]], max_new_tokens=2, eos_token_id=None)
    assert ids.shape == (1, 5)
    cache = m(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
    step = m(ids[:, -1:], past_key_values=cache).logits
    assert_close(step, m(ids, logits_to_keep=1).logits, 0.05)
