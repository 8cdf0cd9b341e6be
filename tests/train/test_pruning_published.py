"""Pruning on trained weights. `pytest -s` prints the figures."""

import functools

import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.readers import read_lines
from flaxmodels.train import prune
from tests.support.checkpoints import SMOLLM2, published


@pytest.mark.slow
def test_smollm2_without_a_quarter_of_its_mlps_is_far_better_than_a_random_cut(shared):
    source = fm.load(published(SMOLLM2), dtype="float32")
    text = "\n".join(read_lines(shared / "data/wikitext2/wiki.test.raw"))
    ids = np.array(source.tokenizer.encode(text, add_special_tokens=False))
    # Eight windows from all over the text.
    windows = ids[: len(ids) // 512 * 512].reshape(-1, 1, 512)
    windows = windows[:: len(windows) // 8][:8]

    def perplexity(model):
        return float(np.exp(np.mean([model(each, labels=each).loss for each in windows])))

    cut = functools.partial(prune, source, intermediate_size=1152)
    found = {
        "whole": perplexity(source),
        "by activations": perplexity(
            cut(shared / "data/wikitext2/wiki.valid.raw", rows=16, length=256)
        ),
        **{f"random {seed}": perplexity(cut(ranking="random", seed=seed)) for seed in range(2)},
    }
    print(found)
    assert found["whole"] < found["by activations"] < min(found["random 0"], found["random 1"]) / 2
