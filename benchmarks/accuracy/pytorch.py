"""Fine-tunes and scores with transformers alone, on batches in the order of the records."""

from pathlib import Path
from typing import Any

import torch
import transformers
from seqeval.metrics import f1_score
from torchmetrics.functional.text import squad

from benchmarks.accuracy.subsets import Recipe, Records

_LONGEST_ANSWER = 30


class Tagging:
    def __init__(self, source: str, train: Records) -> None:
        self.tags = sorted({tag for record in train for tag in record["tags"]})
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForTokenClassification.from_pretrained(
            source,
            id2label=dict(enumerate(self.tags)),
            label2id={tag: number for number, tag in enumerate(self.tags)},
        )

    def _run(self, records: Records) -> list[torch.Tensor]:
        """Returns each sentence's logits at the first token of each word."""
        words = [[f" {word}" for word in record["tokens"]] for record in records]
        batch = self.tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        logits = self.model(batch.input_ids, batch.attention_mask).logits
        return [
            logits[row, [batch.word_ids(row).index(word) for word in range(len(sentence))]]
            for row, sentence in enumerate(words)
        ]

    def loss(self, records: Records) -> torch.Tensor:
        labels = [self.tags.index(tag) for record in records for tag in record["tags"]]
        return torch.nn.CrossEntropyLoss()(torch.cat(self._run(records)), torch.tensor(labels))

    def score(self, records: Records) -> dict[str, float]:
        records = sorted(records, key=lambda record: len(" ".join(record["tokens"])))
        logits = [sentence for batch in _batches(records, 8) for sentence in self._run(batch)]
        found = [[self.tags[tag] for tag in sentence.argmax(-1)] for sentence in logits]
        return {"f1": float(f1_score([record["tags"] for record in records], found))}


class Answering:
    def __init__(self, source: str, train: Records) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModelForQuestionAnswering.from_pretrained(source)

    def _run(self, records: Records) -> tuple[Any, torch.Tensor]:
        """Returns the encoding, and logits [batch, time, 2] that rule out the padding."""
        pairs = [(record["question"].strip(), record["context"]) for record in records]
        batch = self.tokenizer(pairs, padding=True, return_tensors="pt")
        output = self.model(batch.input_ids, batch.attention_mask)
        logits = torch.stack([output.start_logits, output.end_logits], dim=-1)
        return batch, logits.masked_fill(batch.attention_mask[..., None] == 0, -torch.inf)

    def loss(self, records: Records) -> torch.Tensor:
        batch, logits = self._run(records)
        targets = []
        for row, record in enumerate(records):
            (answer,) = record["answers"]
            ends = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
            targets.append([batch.char_to_token(row, end, sequence_index=1) for end in ends])
        return torch.nn.CrossEntropyLoss()(logits, torch.tensor(targets))

    def _answer(self, record: dict[str, Any]) -> str:
        batch, (logits,) = self._run([record])
        context = [token for token, text in enumerate(batch.sequence_ids(0)) if text == 1]
        starts, ends = logits.T.tolist()
        spans = [(a, b) for a in context for b in context if 0 <= b - a < _LONGEST_ANSWER]
        first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
        return record["context"][batch.token_to_chars(first)[0] : batch.token_to_chars(last)[1]]

    def score(self, records: Records) -> dict[str, float]:
        found = [{"id": each["id"], "prediction_text": self._answer(each)} for each in records]
        wanted = [
            {"id": each["id"], "answers": {"text": [each["answers"][0]["text"]]}}
            for each in records
        ]
        return {name: percent.item() / 100 for name, percent in squad(found, wanted).items()}


TASKS = {"ner": Tagging, "qa": Answering}


def finetune(
    task: str, source: str, recipe: Recipe, train: Records, test: Records, out: Path
) -> dict[str, Any]:
    """Returns the scores and each step's loss. `out` gets the model before and after training."""
    torch.manual_seed(0)
    learner = TASKS[task](source, train)
    model = learner.model.float().train()

    def save(name: str) -> None:
        model.save_pretrained(out / name)
        learner.tokenizer.save_pretrained(out / name)

    save("initial")
    batches, warmup = _batches(train, recipe.batch_size), recipe.warmup_steps
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, recipe.learning_rate, (0.9, 0.98), 1e-6, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / warmup, (len(batches) - step) / (len(batches) - warmup)),
    )
    losses = []
    for batch in batches:
        loss = learner.loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    save("transformers")
    model.eval()
    with torch.inference_mode():
        return learner.score(test) | {"losses": losses}


def _batches(records: Records, size: int) -> list[Records]:
    return [records[start : start + size] for start in range(0, len(records), size)]
