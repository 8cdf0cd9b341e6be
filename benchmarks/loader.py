"""The host's side of pretraining: tokenizing beside datatrove, and batches from a store."""

import atexit
import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint import SCRATCH_VARIABLE, VOCAB_SIZE
from benchmarks.rows import Contestant, Row

_BATCH, _LENGTH = 64, 2048
_TEXT_CHARACTERS, _DOCUMENT_CHARACTERS = 10_000_000, 2000


def rows(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    for millions in (20, 200):
        ours = Contestant("flaxmodels", "jax", partial(_batches, millions * 10**6), ours=True)
        yield Row(f"store-{millions}M", [ours], _BATCH * _LENGTH, 0)
    ours = Contestant("flaxmodels", "jax", _our_tokenizing, ours=True)
    peer = Contestant("datatrove", "torch", _their_tokenizing)
    yield Row("tokenize", [ours, peer], _TEXT_CHARACTERS, 0, "chars")


def _scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE]))


def _batches(tokens: int) -> Callable[[], Any]:
    """Read, packed, masked and on the device, from documents of about 700 tokens."""
    from etils import epath

    from flaxmodels.configs.run_files import load_run_config
    from flaxmodels.sharding import make_mesh
    from flaxmodels.train import TrainStep
    from flaxmodels.train.data.rows import Rows
    from flaxmodels.train.data.store import MegatronStore, write_store
    from flaxmodels.train.data.stream import Corpus, training_batches

    rng, stem = np.random.default_rng(0), _scratch() / "store"
    ids = [0, *rng.integers(2, VOCAB_SIZE, 50_000).tolist()]
    sizes = (int(rng.lognormal(6.05, 1)) + 2 for _ in range(tokens // 700))
    write_store(epath.Path(stem), ((ids[:size], True) for size in sizes), VOCAB_SIZE)
    corpus = Corpus([(Rows([MegatronStore(str(stem))], _LENGTH, 0, VOCAB_SIZE), 1)], seed=0)
    step = TrainStep(load_run_config("ultrabert-150m", {"batch_size": _BATCH}), make_mesh())
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    batches = stack.enter_context(training_batches(corpus, step.objective, step.layout, 0, 10**9))
    return lambda: next(batches)["input_ids"]


def _text_and_tokenizer() -> Path:
    """A folder with Python's documentation in text/, and a tokenizer learnt from it.

    Each Python has its own documentation, so all contestants take the first one's.
    """
    import json

    from flaxmodels.train.data import bpe, python_docs

    text = " ".join(json.loads(line)["text"] for line in python_docs.json_lines().splitlines())
    starts = itertools.cycle(range(0, len(text) - _DOCUMENT_CHARACTERS, _DOCUMENT_CHARACTERS))
    folder = _scratch()
    (folder / "text").mkdir()
    with (folder / "text/all.jsonl").open("w") as file:
        for start in itertools.islice(starts, _TEXT_CHARACTERS // _DOCUMENT_CHARACTERS):
            print(json.dumps({"text": text[start : start + _DOCUMENT_CHARACTERS]}), file=file)
    bpe.train_tokenizer([text], 8192).save(folder / "tokenizer")
    shared = folder.with_name("documents")
    with contextlib.suppress(OSError):
        folder.rename(shared)
    return shared


def _ordinary_ids(store: Path) -> np.ndarray:
    """We open a document with the special token, and datatrove closes one with it."""
    ids = np.fromfile(next(store.glob("*.bin")), np.uint16)
    return ids[ids != 0]


def _our_tokenizing() -> Callable[[], Any]:
    from flaxmodels.train import tokenize

    folder = _text_and_tokenizer()

    def call() -> Any:
        tokenize(folder / "text", out := _scratch(), folder / "tokenizer")
        return _ordinary_ids(out)

    return call


def _their_tokenizing() -> Callable[[], Any]:
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer

    folder = _text_and_tokenizer()

    def call() -> Any:
        out, tokenizer = _scratch(), str(folder / "tokenizer/tokenizer.json")
        writer = MegatronDocumentTokenizer(str(out), tokenizer_name_or_path=tokenizer)
        writer.run(JsonlReader(str(folder / "text")).run())
        return _ordinary_ids(out)

    return call
