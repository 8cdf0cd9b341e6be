"""What a PyTorch user runs in place of `flaxmodels eval`. The tests take it as their reference."""

import csv
import json
import math
import statistics
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


def perplexity(
    name: str, file: str, max_length: int, stride: int, device: str = "cpu", exact: bool = False
) -> dict[str, float]:
    """The sliding window of transformers' guide, with logits for the scored tokens alone.

    `exact` takes the softmax in float64: on a CPU, torch's float32 loss is low by about 2e-5.
    """
    import torch

    model, tokenizer = load("CausalLM", name, device)
    text = Path(file).read_text("utf-8")
    ids = tokenizer(text, return_tensors="pt").input_ids.to(device)
    total, tokens, seen = 0.0, 0, 0
    for start in range(0, ids.shape[1], stride):
        window = ids[:, start : start + max_length]
        stop = start + window.shape[1]
        if count := min(stop - seen, window.shape[1] - 1):
            with torch.inference_mode():
                logits = model(window[:, :-1], logits_to_keep=count, use_cache=False).logits
            logits = logits.double() if exact else logits
            total += torch.nn.functional.cross_entropy(logits[0], window[0, -count:]).item() * count
        tokens, seen = tokens + count, stop
        if stop == ids.shape[1]:
            break
    return {"perplexity": math.exp(total / tokens), "loss": total / tokens}


def mlm(name: str, file: str, batch_size: int, device: str = "cpu") -> dict[str, float]:
    """Scores texts that fit one window. It draws the masks as we do, so that the losses agree."""
    import numpy as np
    import torch

    model, tokenizer = load("MaskedLM", name, device)
    model.sparse_prediction = True
    total, hits, tokens = 0.0, 0, 0
    for records in batches(_records(file), batch_size):
        batch = tokenizer([each["text"] for each in records], padding=True, return_tensors="pt")
        labels = torch.full_like(batch.input_ids, -100)
        for ids, wanted, length in zip(
            batch.input_ids, labels, batch.attention_mask.sum(1), strict=True
        ):
            rng = np.random.default_rng([0, zlib.crc32(ids[:length].int().numpy().data)])
            words = int(length) - 2
            places = 1 + rng.random(words).argsort()[: max(round(0.15 * words), 1)]
            wanted[places], ids[places] = ids[places], tokenizer.mask_token_id
        output = model(**batch.to(device), labels=labels.to(device))
        targets = labels[labels >= 0]
        total, tokens = total + output.loss.item() * len(targets), tokens + len(targets)
        hits += int((output.logits.argmax(-1).cpu() == targets).sum())
    return {"loss": total / tokens, "accuracy": hits / tokens}


def classification(name: str, file: str, batch_size: int, device: str = "cpu") -> dict[str, float]:
    from sklearn import metrics

    (model, tokenizer), records = load("SequenceClassification", name, device), _records(file)
    found = []
    for texts in batches([each["text"] for each in records], batch_size):
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt").to(device)).logits
        found += [model.config.id2label[best] for best in logits.argmax(-1).tolist()]
    wanted = [each["label"] for each in records]
    return {
        "accuracy": metrics.accuracy_score(wanted, found),
        "f1_macro": metrics.f1_score(wanted, found, average="macro"),
    }


def ner(name: str, file: str, batch_size: int, device: str = "cpu") -> dict[str, float]:
    from seqeval import metrics

    (model, tokenizer), records = load("TokenClassification", name, device), _records(file)
    found = []
    for sentences in batches([each["tokens"] for each in records], batch_size):
        batch = tokenizer(sentences, is_split_into_words=True, padding=True, return_tensors="pt")
        for row, best in enumerate(model(**batch.to(device)).logits.argmax(-1).tolist()):
            firsts = (batch.word_to_tokens(row, n).start for n in range(len(sentences[row])))
            found.append([model.config.id2label[best[first]] for first in firsts])
    wanted = [each["tags"] for each in records]
    return {
        "f1": metrics.f1_score(wanted, found),
        "accuracy": metrics.accuracy_score(wanted, found),
    }


def qa(name: str, file: str, batch_size: int, device: str = "cpu") -> dict[str, float]:
    from torchmetrics.functional.text import squad

    records = _records(file)
    found = answers(*load("QuestionAnswering", name, device), records, batch_size)
    given = [{"id": n, "prediction_text": each["answer"]} for n, each in enumerate(found)]
    wanted = [{"id": n, "answers": {"text": each["answers"]}} for n, each in enumerate(records)]
    return {"f1": float(squad(given, wanted)["f1"]) / 100}


def answers(
    model: Any, tokenizer: Any, records: Sequence[dict[str, Any]], batch_size: int
) -> list[dict[str, Any]]:
    """Finds each question's likeliest span of up to 30 tokens, as transformers 5 no longer does."""
    import torch

    found = []
    for pairs in batches([(each["question"], each["context"]) for each in records], batch_size):
        batch = tokenizer(pairs, padding=True, return_tensors="pt")
        allowed = torch.tensor([[x == 1 for x in batch.sequence_ids(n)] for n in range(len(pairs))])
        allowed[:, 0] = True
        starts, ends = (
            logits.float().cpu().masked_fill(~allowed, -torch.inf).softmax(-1)[:, 1:]
            for logits in model(**batch.to(model.device))[:2]
        )
        for row, spans in enumerate((starts[..., None] * ends[:, None]).triu().tril(29)):
            tokens = divmod(int(spans.argmax()), len(spans))
            first, last = (batch.token_to_chars(row, token + 1) for token in tokens)
            found.append({"answer": pairs[row][1][first.start : last.end], "score": spans.max()})
    return found


def similarity(name: str, file: str, batch_size: int, device: str = "cpu") -> dict[str, float]:
    from scipy import stats

    model, records = embedder(name, device), _records(file)
    texts = [each[role] for role in ("text", "text_pair") for each in records]
    vectors = model.encode(texts, batch_size=batch_size, convert_to_tensor=True)
    found = model.similarity_pairwise(*vectors.chunk(2)).tolist()
    wanted = [each["score"] for each in records]
    return {
        "spearman": stats.spearmanr(found, wanted)[0],
        "pearson": stats.pearsonr(found, wanted)[0],
    }


def retrieval(name: str, folder: str, batch_size: int, device: str = "cpu") -> dict[str, float]:
    model = embedder(name, device)
    corpus, queries, qrels = read_beir(Path(folder))
    options = {"batch_size": batch_size, "convert_to_tensor": True}
    scores = model.similarity(
        model.encode_query(list(queries.values()), **options),
        model.encode_document(list(corpus.values()), **options),
    )
    best, ids = scores.topk(min(len(corpus), 200)), list(corpus)
    rows = zip(queries, best.values.tolist(), best.indices.tolist(), strict=True)
    run = {query: {ids[i]: x for x, i in zip(*row, strict=True)} for query, *row in rows}
    return trec_metrics(qrels, run)


def read_beir(folder: Path) -> tuple[dict[str, str], dict[str, str], dict[str, dict[str, int]]]:
    def texts(name: str) -> dict[str, str]:
        rows = _records(folder / name)
        return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}

    qrels: dict[str, dict[str, int]] = {}
    with (folder / "qrels/test.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            qrels.setdefault(row["query-id"], {})[row["corpus-id"]] = int(row["score"])
    queries = {query: text for query, text in texts("queries.jsonl").items() if query in qrels}
    return texts("corpus.jsonl"), queries, qrels


def trec_metrics(qrels: Any, run: Any) -> dict[str, float]:
    import pytrec_eval

    measures = {"ndcg_cut.10", "recall.10,100", "recip_rank"}
    results = pytrec_eval.RelevanceEvaluator(qrels, measures).evaluate(run).values()
    names = {"ndcg@10": "ndcg_cut_10", "recall@10": "recall_10", "recall@100": "recall_100"}
    means = {ours: statistics.fmean(row[name] for row in results) for ours, name in names.items()}
    reciprocals = (row["recip_rank"] for row in results)
    return means | {"mrr@10": statistics.fmean(x if x >= 0.1 else 0 for x in reciprocals)}


def load(head: str, name: Any, device: str, dtype: str = "float32") -> tuple[Any, Any]:
    """Returns a model that keeps no gradients, and its tokenizer."""
    import transformers

    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=dtype)
    return model.to(device).requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def embedder(name: str, device: str, dtype: str = "float32") -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device=device, model_kwargs={"dtype": dtype})


def _records(file: str | Path) -> list[dict[str, Any]]:
    with Path(file).open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))
