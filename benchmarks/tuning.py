"""What `embed`, `sft` and `dpo` learn from published weights, on subsets sized for two cores.

    python -m benchmarks.tuning DATA OUT [embed] [embed-peer] [sft] [dpo]

DATA holds scifact/, self_instruct/ and qa_feedback/. Each job prints a line of JSON. Our decoder
exports are scored by transformers, and sentence-transformers trains on the very batches that we do.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

import flaxmodels as fm
from flaxmodels import readers
from flaxmodels.train import train
from flaxmodels.train.data.packed import epoch_batches

MODERNBERT, SMOLLM2 = "answerdotai/ModernBERT-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PAIRS, _DOCUMENTS, _LENGTH, _BATCH, _RATE, _WARMUP = 320, 500, 48, 16, 8e-5, 2

Records = list[dict[str, Any]]


class SciFact:
    """Holds training pairs with no text twice, and the test queries with a cut-down corpus."""

    def __init__(self, data: Path) -> None:
        seen, self.test = (readers.read_beir(data / "scifact", split=x) for x in ("train", "test"))
        texts = {each.id: each.full_text for each in seen.corpus()}
        chosen: dict[str, str] = {}
        for query, judged in seen.qrels.items():
            if unused := [document for document in judged if document not in chosen]:
                chosen[unused[0]] = query
        self.pairs = [
            {"query": seen.queries[query], "positive": texts[document]}
            for document, query in list(chosen.items())[:_PAIRS]
        ]
        relevant = [document for judged in self.test.qrels.values() for document in judged]
        self.corpus = {
            key: texts[key] for key in [*dict.fromkeys([*relevant, *texts])][:_DOCUMENTS]
        }

    def ndcg(self, encode: Any) -> float:
        import pytrec_eval

        queries, documents = (
            encode(list(texts.values()), normalize_embeddings=True)
            for texts in (self.test.queries, self.corpus)
        )
        scores = (
            dict(zip(self.corpus, row, strict=True)) for row in (queries @ documents.T).tolist()
        )
        judge = pytrec_eval.RelevanceEvaluator(self.test.qrels, {"ndcg_cut.10"})
        judged = judge.evaluate(dict(zip(self.test.queries, scores, strict=True)))
        return float(np.mean([each["ndcg_cut_10"] for each in judged.values()]))


def embed(data: Path, out: Path) -> dict[str, Any]:
    task = SciFact(data)
    settings = {"batch_size": _BATCH, "data.length": _LENGTH, "optimizer.warmup_steps": _WARMUP}
    result = _train("embed", MODERNBERT, out, task.pairs, _RATE, settings)
    return {
        name: task.ndcg(fm.pipeline("embedding", model=model, max_length=_LENGTH))
        for name, model in (("ndcg_after", result.export), ("ndcg_before", MODERNBERT))
    }


def embed_peer(data: Path, out: Path) -> dict[str, Any]:
    import torch
    from sentence_transformers.sentence_transformer import SentenceTransformer, losses

    task, model = SciFact(data), SentenceTransformer(MODERNBERT, device="cpu").train()
    model.max_seq_length, steps = _LENGTH, _PAIRS // _BATCH
    loss = losses.MultipleNegativesRankingLoss(model, scale=20)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP, (steps - step) / (steps - _WARMUP))
    )
    sizes = [int(model.preprocess([*x.values()])["attention_mask"].sum()) for x in task.pairs]
    for batch in epoch_batches(sizes, _BATCH, (0, 0, 0)):
        columns = [[task.pairs[at][role] for at in batch] for role in ("query", "positive")]
        loss([model.preprocess(texts) for texts in columns], None).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return {"ndcg_after": task.ndcg(model.encode)}


def sft(data: Path, out: Path) -> dict[str, Any]:
    """Trains on the 96 shortest seed tasks, and tests on the 40 shortest evaluation tasks."""

    def shortest(name: str, count: int) -> Records:
        found = readers.read_conversations(data / "self_instruct" / name)
        return _shortest([{"prompt": x.prompt, "completion": x.completion} for x in found], count)

    held_out = shortest("user_oriented_instructions.jsonl", 40)
    settings = {"batch_size": 8, "epochs": 1, "data.eval": _written(out / "eval.jsonl", held_out)}
    result = _train("sft", SMOLLM2, out, shortest("seed_tasks.jsonl", 96), 1e-4, settings)
    losses = {"eval_loss_in_our_log": result.metrics["eval_loss"]}
    for name, model in (("eval_loss_before", SMOLLM2), ("eval_loss_after", result.export)):
        sums, counts = _reply_log_probs(model, [tuple(x.values()) for x in held_out]).T
        losses[name] = -sums.sum() / counts.sum()
    return losses


def dpo(data: Path, out: Path) -> dict[str, Any]:
    """Trains on half of the 64 shortest pairs, and tests on the rest. All margins start at 0."""
    lines = (data / "qa_feedback/dev_pairs.jsonl").read_text().splitlines()
    keys = "prompt", "chosen", "rejected"
    pairs = _shortest([{key: json.loads(line)[key] for key in keys} for line in lines], 64)
    result = _train("dpo", SMOLLM2, out, pairs[::2], 1e-5, {"batch_size": 4, "epochs": 1})
    replies = [(pair["prompt"], pair[key]) for pair in pairs for key in keys[1:]]
    own, reference = (_reply_log_probs(x, replies)[:, 0] for x in (result.export, SMOLLM2))
    rewards = 0.1 * (own - reference)
    margins = rewards[::2] - rewards[1::2]
    return {
        name: {
            "margin": part.mean(),
            "standard_error": part.std(ddof=1) / len(part) ** 0.5,
            "accuracy": (part > 0).mean(),
        }
        for name, part in (("train", margins[::2]), ("held_out", margins[1::2]))
    }


def _train(
    preset: str, init: str, out: Path, records: Records, rate: float, settings: dict[str, Any]
) -> Any:
    data = {"train": _written(out / "train.jsonl", records), "holdout": 0}
    common = {"init": init, "out": out / "run", "data": data, "dtype": "float32", "log.every": 1}
    return train(preset, {**common, "optimizer.learning_rate": rate, **settings})


def _written(path: Path, records: Records) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def _shortest(records: Records, count: int) -> Records:
    return sorted(records, key=lambda record: sum(map(len, record.values())))[:count]


def _reply_log_probs(source: Any, exchanges: list[tuple[str, ...]]) -> np.ndarray:
    """Returns each reply's log-probability given its prompt, and its number of tokens."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    chat, results = AutoTokenizer.from_pretrained(source).apply_chat_template, []
    for prompt, reply in exchanges:
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        ids = chat(turns, return_tensors="pt")["input_ids"]
        count = ids.shape[1] - len(chat(turns[:1], add_generation_prompt=True)["input_ids"])
        with torch.inference_mode():
            log_probs = model(ids[:, :-1], logits_to_keep=count).logits.log_softmax(-1)
        results.append((float(log_probs.gather(2, ids[:, -count:, None]).sum()), count))
    return np.array(results)


JOBS = {"embed": embed, "embed-peer": embed_peer, "sft": sft, "dpo": dpo}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    options = parser.parse_args()
    for job in options.jobs:
        print(json.dumps({"job": job, **JOBS[job](options.data, options.out / job)}), flush=True)
