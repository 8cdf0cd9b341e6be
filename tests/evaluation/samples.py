"""Small data files and checkpoints to score, and the PyTorch route to hold the scores to."""

import json

import numpy as np

import flaxmodels as fm
from tests.support.checkpoints import tiny_tokenizer

QUERY_PROMPT = "Question: "

_WORDS = ["the", "cat", "is", "a", "small", "dog", "sun", "sets", "in", "west", "rain", "on", "us"]


def sentences(count, seed=0, longest=9):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS, rng.integers(2, longest))) for _ in range(count)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_beir(folder, corpus, queries, qrels):
    (folder / "qrels").mkdir(parents=True)
    for name, texts in {"corpus": corpus, "queries": queries}.items():
        write_lines(folder / f"{name}.jsonl", ({"_id": k, "text": x} for k, x in texts.items()))
    lines = [f"{q}\t{d}\t{gain}\n" for q, row in qrels.items() for d, gain in row.items()]
    (folder / "qrels/test.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    return folder


def small_beir():
    """The corpus, queries and graded qrels. A query is the start of its best document."""
    corpus = {f"d{n}": text for n, text in enumerate(dict.fromkeys(sentences(130, longest=12)))}
    queries = {f"q{n}": corpus[f"d{n}"][:14].strip() for n in range(12)}
    qrels = {f"q{n}": {f"d{n}": 2, f"d{n + 20}": 1, f"d{n + 40}": 0} for n in range(12)}
    return corpus, queries, qrels


def causal_tokenizer(bos, **config):
    """The tiny tokenizer, which puts a BOS before a text as Gemma 2's does, or nothing."""
    definition = json.loads(tiny_tokenizer().definition)
    definition["post_processor"]["single"] = definition["post_processor"]["single"][not bos : 2]
    roles = {"bos_token": "[CLS]", "eos_token": "[SEP]", "pad_token": "[PAD]"}
    return fm.Tokenizer(json.dumps(definition), **roles, **config)


def add_embedding_files(folder, pooling="mean", similarity="cosine"):
    """Has sentence-transformers make an embedding model of the checkpoint in `folder`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(folder), max_seq_length=64)
    model = SentenceTransformer(
        modules=[encoder, modules.Pooling(encoder.get_embedding_dimension(), pooling)],
        prompts={"query": QUERY_PROMPT, "document": "Text: "},
        similarity_fn_name=similarity,
        device="cpu",
    )
    model.save(str(folder), create_model_card=False)
    return model
