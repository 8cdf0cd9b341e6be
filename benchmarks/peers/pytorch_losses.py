"""What a PyTorch user trains with. Each function returns a model, and its loss on the records."""

from functools import partial
from typing import Any

from benchmarks.harness.files import new_path
from benchmarks.harness.rows import Call
from benchmarks.harness.setting import device
from benchmarks.inputs.texts import LABELS, Record
from benchmarks.peers import pytorch_eval

LENGTH = 512

Trainable = tuple[Any, Call]


def pretrain(head: str, shape: tuple[int, int], folder: str, records: list[Record]) -> Trainable:
    """Returns a language model and its loss. Each step takes the next rows of the joined texts."""
    import torch
    import transformers

    model, tokenizer = _load(head, folder)
    ids = [token for text in tokenizer([x["text"] for x in records]).input_ids for token in text]
    rows = torch.tensor(ids).split(shape[1])
    batches = pytorch_eval.batches(rows, shape[0])
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=head == "MaskedLM")
    model.sparse_prediction = True
    return (
        model,
        lambda: model(**{k: x.to(device()) for k, x in collate(next(batches)).items()}).loss,
    )


def classify(folder: str, records: list[Record]) -> Trainable:
    model, tokenizer = _load("SequenceClassification", folder)
    batch = _encode(tokenizer, [each["text"] for each in records])
    labels = batch.input_ids.new_tensor([LABELS.index(each["label"]) for each in records])
    return model, lambda: model(**batch, labels=labels).loss


def ner(folder: str, records: list[Record]) -> Trainable:
    model, tokenizer = _load("TokenClassification", folder)
    batch = _encode(tokenizer, [each["tokens"] for each in records], is_split_into_words=True)
    labels = batch.input_ids.new_full(batch.input_ids.shape, -100)
    for row, record in enumerate(records):
        for word, tag in enumerate(record["tags"]):
            labels[row, batch.word_to_tokens(row, word).start] = LABELS.index(tag)
    return model, lambda: model(**batch, labels=labels).loss


def qa(folder: str, records: list[Record]) -> Trainable:
    import torch

    model, tokenizer = _load("QuestionAnswering", folder)
    batch = _encode(tokenizer, [(each["question"], each["context"]) for each in records])
    ends = [
        [batch.char_to_token(row, at, 1) for at in (0, len(record["answers"][0]) - 1)]
        for row, record in enumerate(records)
    ]
    labels, is_padding = batch.input_ids.new_tensor(ends), batch.attention_mask[..., None] == 0

    def loss() -> Any:
        # transformers' own loss counts the padding among the places for an answer.
        logits = torch.stack(model(**batch)[:2], -1).masked_fill(is_padding, -torch.inf)
        return torch.nn.functional.cross_entropy(logits, labels)

    return model, loss


def embed(folder: str, records: list[Record], parts: int = 1) -> Trainable:
    from sentence_transformers.sentence_transformer import SentenceTransformer, losses
    from sentence_transformers.util import batch_to_device

    model = SentenceTransformer(folder, device=device())
    model.max_seq_length, loss = LENGTH, losses.MultipleNegativesRankingLoss(model)
    if parts > 1:
        size = len(records) // parts
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=size)
    columns = [
        batch_to_device(model.preprocess([each[role] for each in records]), device())
        for role in ("query", "positive")
    ]
    return model, lambda: loss([*map(dict, columns)], None)


def with_trl(method: str, folder: str, records: list[Record], lora_rank: int = 0) -> Trainable:
    """Returns TRL's model and loss, without the gradient checkpointing that would slow it."""
    import datasets
    import peft
    import trl
    from transformers import AutoModelForCausalLM

    def turn(role: str, text: str) -> list[Record]:
        return [{"role": "user" if role == "prompt" else "assistant", "content": text}]

    load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype="float32")
    chats = [{role: turn(role, text) for role, text in each.items()} for each in records]
    options = {"use_cpu": device() == "cpu", "bf16": False, "gradient_checkpointing": False}
    others = {"ref_model": load()} if method == "DPO" else {}
    if lora_rank:
        others["peft_config"] = peft.LoraConfig(r=lora_rank, target_modules="all-linear")
    config, kind = (getattr(trl, method + name) for name in ("Config", "Trainer"))
    arguments = config(str(new_path()), max_length=LENGTH, report_to=[], **options)
    trainer = kind(
        load(), args=arguments, train_dataset=datasets.Dataset.from_list(chats), **others
    )
    batch = trainer._prepare_inputs(trainer.data_collator(list(trainer.train_dataset)))
    return trainer.model, lambda: trainer.compute_loss(trainer.model, {**batch})


def _load(head: str, folder: str) -> tuple[Any, Any]:
    model, tokenizer = pytorch_eval.load(head, folder, device())
    return model.requires_grad_(), tokenizer


def _encode(tokenizer: Any, inputs: list[Any], **options: Any) -> Any:
    return tokenizer(inputs, padding=True, return_tensors="pt", **options).to(device())
