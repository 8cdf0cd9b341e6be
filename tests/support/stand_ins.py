"""Tiny random checkpoints under the names of published ones, for examples to load."""

from tests.support.checkpoints import torch_folder, ultrabert_tokenizer

STAND_INS = {
    "dmis-lab/UltraBERT-150M": ("ultrabert", "masked-lm"),
    "dmis-lab/UltraBERT-Embed-150M": ("ultrabert", "none"),
    "google/gemma-2-2b": ("gemma2", "causal-lm"),
}


def save_stand_in(hub_id, folder):
    """Returns transformers' model. A program that runs in `folder` finds it under `hub_id`."""
    tokenizer, (family, head) = ultrabert_tokenizer(), STAND_INS[hub_id]
    settings = {"vocab_size": len(tokenizer), "tie_word_embeddings": False}
    return torch_folder(folder / hub_id, family, head, tokenizer, **settings)
