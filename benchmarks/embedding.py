"""The embedding pipeline beside sentence-transformers, from real texts to vectors.

The texts are runs of 1 to 15 paragraphs of Python's documentation, and the model is UltraBERT-150M
with random weights and a tokenizer learnt from that text, so that nothing is downloaded.
"""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoint import ultrabert_150m, written_once
from benchmarks.rows import TOLERANCES, Contestant, Row, our_attention

# The number of texts, the dtypes, and the batch sizes that sentence-transformers is given.
_WORKLOADS = {
    "cpu": (48, ("float32", "bfloat16"), (32, 4)),
    "cuda": (8192, ("bfloat16",), (32, 256)),
}
_MOST_TEXTS = max(count for count, _, _ in _WORKLOADS.values())


def rows(device: str) -> Iterator[Row]:
    count, dtypes, batch_sizes = _WORKLOADS[device]
    for dtype in dtypes:
        ours = Contestant("flaxmodels", "jax", partial(_ours, count, dtype), ours=True)
        peers = [
            Contestant(
                f"sentence-transformers-{size}",
                "torch",
                partial(_theirs, count, dtype, device, size),
            )
            for size in batch_sizes
        ]
        yield Row(f"texts-{dtype}", [ours, *peers], count, TOLERANCES[dtype], "texts")


def _model_and_texts(count: int) -> tuple[Path, list[str]]:
    weights = ultrabert_150m()

    def write(folder: Path) -> None:
        from flaxmodels.train.data import bpe, python_docs

        documents = [json.loads(line)["text"] for line in python_docs.json_lines().splitlines()]
        paragraphs, rng = "\n".join(documents).splitlines(), np.random.default_rng(0)
        texts = [
            "\n".join(paragraphs[rng.integers(len(paragraphs)) :][: int(2 ** rng.uniform(0, 4))])
            for _ in range(_MOST_TEXTS)
        ]
        (folder / "texts.json").write_text(json.dumps(texts))
        for name, content in bpe.train_tokenizer(documents, 8192).files().items():
            (folder / name).write_bytes(content)
        for file in weights.iterdir():
            os.link(file, folder / file.name)

    folder = written_once("embedding", write)
    return folder, json.loads((folder / "texts.json").read_text())[:count]


def _ours(count: int, dtype: str) -> Callable[[], Any]:
    import flaxmodels as fm

    folder, texts = _model_and_texts(count)
    return partial(fm.pipeline("embedding", folder, dtype=dtype, attention=our_attention()), texts)


def _theirs(count: int, dtype: str, device: str, batch_size: int) -> Callable[[], Any]:
    from sentence_transformers import SentenceTransformer

    folder, texts = _model_and_texts(count)
    model = SentenceTransformer(str(folder), device=device, model_kwargs={"dtype": dtype})
    return partial(model.encode, texts, batch_size=batch_size)
