"""What a PyTorch user runs in place of `flaxmodels eval`. The tests take it as their reference.

python pytorch_eval.py perplexity MODEL FILE MAX_LENGTH STRIDE DEVICE
python pytorch_eval.py retrieval MODEL FOLDER BATCH_SIZE DEVICE
"""

import csv
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any


def perplexity(
    name: str, file: str, max_length: int, stride: int, device: str = "cpu", exact: bool = False
) -> dict[str, float]:
    """The sliding window of transformers' guide, with logits for the scored tokens alone.

    `exact` takes the softmax in float64: on a CPU, torch's float32 loss is low by about 2e-5.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)
    text = Path(file).read_text("utf-8")
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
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


def retrieval(name: str, folder: str, batch_size: int, device: str = "cpu") -> dict[str, float]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=device, model_kwargs={"dtype": "float32"})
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
        with (folder / name).open(encoding="utf-8") as file:
            rows = map(json.loads, file)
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


if __name__ == "__main__":
    task, name, data, *numbers, device = sys.argv[1:]
    route: Any = {"perplexity": perplexity, "retrieval": retrieval}[task]
    print(json.dumps(route(name, data, *map(int, numbers), device)))
