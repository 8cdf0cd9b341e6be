"""A tiny Gemma 2 with a tokenizer and a chat template of Gemma's kind, here and in transformers."""

import json

import pytest

import flaxmodels as fm
from tests.support.checkpoints import torch_folder

SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "<start_of_turn>{{ 'user' if turn.role == 'user' else 'model' }}\n"
    "{{ turn.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def gemma_like_tokenizer():
    """Letters are tokens, and other characters fall back to their bytes."""
    tokens = [*SPECIAL, *"▁\nabcdefghijklmnopqrstuvwxyzH", *(f"<0x{i:02X}>" for i in range(256))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos, text = (
        {"SpecialToken": {"id": "<bos>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": True, **flags} for i, token in enumerate(SPECIAL)
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, bos, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [2], "tokens": ["<bos>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
            ],
        },
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
            "unk_token": "<unk>",
            "byte_fallback": True,
        },
    }
    roles = {f"{token[1:-1]}_token": token for token in SPECIAL[:4]}
    return fm.Tokenizer(
        json.dumps(definition), **roles, chat_template=TEMPLATE, padding_side="left"
    )


@pytest.fixture(scope="session")
def tokenizer():
    return gemma_like_tokenizer()


@pytest.fixture(scope="session")
def saved(tmp_path_factory, tokenizer):
    """The folder and transformers' model. It knows the tokenizer's ids short of the bytes."""
    folder = tmp_path_factory.mktemp("gemma")
    # Untied, a random model does not just repeat its last token.
    settings = {
        "vocab_size": 35,
        "bos_token_id": 2,
        "eos_token_id": 1,
        "tie_word_embeddings": False,
    }
    return folder, torch_folder(folder, "gemma2", "causal-lm", tokenizer, **settings)


@pytest.fixture(scope="session")
def m(saved):
    return fm.load(saved[0])


@pytest.fixture(scope="session")
def theirs(saved):
    return saved[1]
