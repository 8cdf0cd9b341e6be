"""Tokenizers and checkpoints for tests: tiny ones, and published ones where they download."""

import contextlib
import functools
import json
import logging
import os
import string
from unittest import mock

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.cli import main
from flaxmodels.convert.stored import flatten, unflatten
from flaxmodels.loading.quantized import abstract_matrix, is_quantizable
from tests.support.helpers import tiny_model, tiny_torch_model

MODERNBERT = "answerdotai/ModernBERT-base"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Many tests need those two models. Where this variable is set, their absence is no reason to skip.
REQUIRE_DOWNLOADS = "FLAXMODELS_REQUIRE_DOWNLOADS"

_SPECIAL = ["[PAD]", "[CLS]", "[SEP]", "[MASK]"]
_MERGES = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["Ġ", "s"], ["Ġ", "i"], ["Ġi", "s"], ["Ġ", "a"]]
_TOKENS = [*_SPECIAL, *"Ġ.,:?ĊTHQ", *string.ascii_lowercase, *map("".join, _MERGES)]


def tiny_tokenizer(**config):
    """Returns a byte-level BPE for lower-case English, within the tiny models' vocabulary."""
    flags = {"single_word": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    cls, sep = ({"SpecialToken": {"id": token, "type_id": 0}} for token in ("[CLS]", "[SEP]"))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "lstrip": token == "[MASK]", **flags}
            for index, token in enumerate(_SPECIAL)
        ],
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [cls, first, sep],
            "pair": [cls, first, sep, second, sep],
            "special_tokens": {
                token: {"id": token, "ids": [_SPECIAL.index(token)], "tokens": [token]}
                for token in ("[CLS]", "[SEP]")
            },
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(_TOKENS)},
            "merges": _MERGES,
        },
    }
    roles = {f"{token[1:-1].lower()}_token": token for token in _SPECIAL}
    return fm.Tokenizer(json.dumps(definition), **roles, **config)


def torch_folder(folder, family, head="masked-lm", tokenizer=None, **settings):
    """Has transformers save a tiny model in `folder`, beside a tokenizer; returns the model."""
    model = tiny_torch_model(family, head, **settings)
    model.save_pretrained(folder)
    for name, content in (tokenizer or tiny_tokenizer()).files().items():
        (folder / name).write_bytes(content)
    return model


def tiny_loaded(family="ultrabert", head="masked-lm", **settings):
    """Returns a tiny model with its tokenizer, without torch."""
    return fm.LoadedModel(*tiny_model(family, head, **settings), tiny_tokenizer())


def assert_same_params(first, second):
    same = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(same, first.params, second.params)


def abstract_params(params, head, scheme):
    """Returns the quantized form of a tree of `ShapeDtypeStruct`s, to compile with."""
    flat = {
        path: abstract_matrix(scheme, path, x.shape, x.dtype) if is_quantizable(path) else x
        for path, x in flatten(params, head).items()
    }
    return unflatten(flat, head)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@functools.cache
def _hub_error(hub_id):
    """Asks the hub's own client, so that a fault in our code cannot pass for an absent model."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(hub_id, "config.json")
    except Exception as error:  # Its HTTP client, whose errors it passes on, varies by release.
        return " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return None


def download_error(hub_id):
    """Returns why a model does not download, or None. A model that is required fails the test."""
    error = _hub_error(hub_id)
    if error and hub_id in (MODERNBERT, SMOLLM2) and os.environ.get(REQUIRE_DOWNLOADS):
        pytest.fail(f"{REQUIRE_DOWNLOADS} is set, and {hub_id} does not download: {error}")
    return error


def published(hub_id):
    """Returns the hub id, or skips the test with the reason why the model does not download."""
    if error := download_error(hub_id):
        pytest.skip(f"{hub_id} does not download here: {error}")
    return hub_id


def ultrabert_tokenizer():
    """Returns UltraBERT's tokenizer, which is SmolLM2's with a few edits."""
    text = fm.Tokenizer.load(published(SMOLLM2)).definition
    text = text.replace('"<jupyter_script>"', '"<|sep|>"').replace('"<empty_output>"', '"<|mask|>"')
    spec = json.loads(text)
    spec["added_tokens"][16]["lstrip"] = True
    spec["pre_tokenizer"] = spec["pre_tokenizer"]["pretokenizers"][1]
    spec["model"] |= {"continuing_subword_prefix": "", "end_of_word_suffix": ""}
    ids = {"<|endoftext|>": 0, "<|sep|>": 15}
    bos, sep = ({"SpecialToken": {"id": token, "type_id": 0}} for token in ids)
    first, second = ({"Sequence": {"id": name, "type_id": n}} for n, name in enumerate("AB"))
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, sep, second],
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in ids.items()},
    }
    roles = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), "<|endoftext|>")
    return fm.Tokenizer(
        json.dumps(spec),
        **roles,
        mask_token="<|mask|>",
        sep_token="<|sep|>",
        model_max_length=32768,
        tokenizer_class="GPT2Tokenizer",
    )


def run_command(capsys, *arguments):
    """Runs `flaxmodels ARGUMENTS` in this process: its exit status, output and error output."""
    capsys.readouterr()
    logger = logging.getLogger("flaxmodels")
    # A command sets up its process, which other tests share.
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(logger, handlers=[], propagate=True, level=logger.level),
        pytest.raises(SystemExit) as stop,
    ):
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


@contextlib.contextmanager
def counting_compilations():
    """Yields a list that gains an entry whenever XLA compiles."""
    compilations = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_same_guesses(actual, expected, tolerance):
    """Asserts that fill-mask results agree in nesting and text, and in scores to `tolerance`."""

    def compare(ours, theirs):
        assert ours == (pytest.approx(theirs, abs=tolerance) if type(theirs) is float else theirs)

    jax.tree.map(compare, actual, expected)
