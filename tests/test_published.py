"""Published weights. Each test skips, and says why, where its model does not download."""

import json
import re

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.readers import read_lines
from tests.support.checkpoints import MODERNBERT, assert_same_guesses, published, run_command

ULTRABERT_150M = "dmis-lab/UltraBERT-150M"
ULTRABERT_EMBED = "dmis-lab/UltraBERT-Embed-150M"

# From transformers' tests/models/ultrabert/test_modeling_ultrabert.py: the first five logits at
# the mask for France and for Germany, and three channels of some hidden states.
LOGITS = {
    ULTRABERT_150M: [
        [-173.299500, -172.092453, -172.083084, -166.659607, -168.356415],
        [-166.776337, -165.526764, -165.573578, -160.336792, -161.950073],
    ],
    "dmis-lab/UltraBERT-380M": [
        [-195.506729, -193.607315, -193.664520, -189.095596, -189.571594],
        [-189.560608, -187.724716, -187.760635, -183.072098, -183.630432],
    ],
}
HIDDEN_STATES = {
    (0, 0): [3.815864, 1.319243, -2.833093],
    (0, 127): [0.084467, -0.133652, -0.315864],
    (0, 128): [3.821545, -4.447476, -2.473820],
    (0, 129): [1.938878, -0.788768, 6.423543],
    (0, 256): [0.796432, -5.030339, -2.032893],
    (1, 0): [0.821952, -1.553840, 1.073606],
}


@pytest.mark.parametrize("hub_id", LOGITS)
def test_ultrabert_logits(hub_id):
    m = fm.load(published(hub_id), dtype="float32")
    batch = m.tokenizer([f"The capital of {land} is <|mask|>." for land in ("France", "Germany")])
    assert batch.input_ids[0] == [0, 504, 3575, 282, 4649, 314, 16, 30]
    logits = np.asarray(m(**batch).logits)[:, 6]
    assert logits.argmax(axis=-1).tolist() == [7042, 11452]
    np.testing.assert_allclose(logits[:, :5], LOGITS[hub_id], rtol=1e-4, atol=1e-4)


def test_ultrabert_says_paris():
    fill = fm.pipeline("fill-mask", published(ULTRABERT_150M))
    best = fill("The capital of France is <|mask|>.")[0]
    assert (best["token_str"], best["score"]) == (" Paris", pytest.approx(0.96124, abs=1e-4))


def test_ultrabert_embed():
    m = fm.load(published(ULTRABERT_EMBED), dtype="float32")
    texts = ["The quick brown fox jumps over the lazy dog. " * 30, "Hello world!"]
    hidden = np.asarray(m(**m.tokenizer(texts, padding=True)).last_hidden_state)
    assert hidden.shape[1] == 302
    for place, expected in HIDDEN_STATES.items():
        np.testing.assert_allclose(hidden[place][:3], expected, rtol=1e-4, atol=1e-4)

    embed = fm.pipeline("embedding", m)
    query = embed("What is the capital of France?", prompt_name="query", normalize_embeddings=True)
    documents = ["Paris is the capital of France.", "Berlin is the capital of Germany."]
    cosines = embed(documents, normalize_embeddings=True) @ query
    np.testing.assert_allclose(cosines, [0.6527, 0.3981], atol=1e-4)


def test_modernbert_says_paris_as_in_transformers(capsys):
    transformers = pytest.importorskip("transformers")
    texts = ["The capital of France is [MASK].", "The sky is [MASK]."]
    status, output, _ = run_command(capsys, "fill-mask", published(MODERNBERT), *texts, "--json")
    results = json.loads(output)
    assert (status, results[0][0]["sequence"]) == (0, "The capital of France is Paris.")
    assert re.fullmatch(r"The sky is \w+\.", results[1][0]["sequence"])
    assert_same_guesses(results, transformers.pipeline("fill-mask", MODERNBERT)(texts), 2e-4)


def masked_page(shared, book, length):
    """So many tokens from the middle of a book, with every 16th masked, and where those are."""
    tokenizer = fm.Tokenizer.load(published(MODERNBERT))
    lines = list(read_lines(shared / f"data/gutenberg/{book}.txt"))
    text = "\n".join(lines[len(lines) // 2 :])
    ids = tokenizer(text, max_length=length, return_tensors="np").input_ids
    masks = np.arange(5, length - 1, 16)
    ids[0, masks] = tokenizer.mask_token_id
    return ids, masks


def our_probabilities(ids, masks, dtype):
    logits = np.asarray(fm.load(MODERNBERT, dtype=dtype)(ids).logits)[0, masks]
    return np.asarray(jax.nn.softmax(logits), np.float64)


def their_probabilities(ids, masks, dtype):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    # At 8,192 tokens, eager attention would hold several copies of 3 GB of scores.
    attention = "eager" if ids.size <= 2048 else "sdpa"
    model = transformers.AutoModelForMaskedLM.from_pretrained(
        MODERNBERT, dtype=dtype, attn_implementation=attention
    )
    with torch.no_grad():
        hidden = model.model(torch.tensor(ids)).last_hidden_state[0, masks]
        return model.decoder(model.head(hidden)).double().softmax(-1).numpy()


PAGES = [
    ("devils_dictionary", 100),
    ("sherlock_holmes", 512),
    ("frankenstein", 2000),
    ("pride_and_prejudice", 8192),
]


@pytest.mark.slow
@pytest.mark.parametrize(("book", "length"), PAGES)
def test_modernbert_in_float32_on_pages_of_books(shared, book, length):
    page = masked_page(shared, book, length)
    error = np.abs(
        their_probabilities(*page, "float32") - our_probabilities(*page, "float32")
    ).max()
    print(f"{length} tokens: the probabilities differ by at most {error:.1e}")
    assert error <= 2e-4


# A CPU without bfloat16 instructions takes PyTorch many minutes for the longer pages.
@pytest.mark.slow
@pytest.mark.parametrize(("book", "length"), PAGES[:2])
def test_modernbert_in_bfloat16_errs_no_more_than_transformers(shared, book, length):
    page = masked_page(shared, book, length)
    exact = their_probabilities(*page, "float32")
    ours, theirs = (
        np.abs(probabilities(*page, "bfloat16") - exact).sum(axis=-1).mean() / 2
        for probabilities in (our_probabilities, their_probabilities)
    )
    print(f"{length} tokens: {ours:.2%} of the probability moves, and {theirs:.2%} in transformers")
    assert ours <= theirs
