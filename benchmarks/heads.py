"""Classes, entities and answers beside transformers: the pipelines, and a fine-tuning step.

The model is ModernBERT-base with a random head, and the texts are sentences of Python's
documentation. transformers 5 has no pipeline for answers, so there its model is decoded here.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import objectives
from benchmarks.checkpoint import written_once
from benchmarks.objectives import DTYPES, MODERNBERT, SCALES, Call, Records, sentences
from benchmarks.rows import TOLERANCES, Contestant, Row, our_attention

_LABELS = ["O", "B-X", "I-X"]
# Each preset's head, its pipeline, and the texts in a call and in a step on a CPU.
_TASKS = {
    "classify": ("sequence-classification", "text-classification", 32, 16),
    "ner": ("token-classification", "token-classification", 32, 16),
    "qa": ("question-answering", "question-answering", 8, 4),
}
_BATCH_SIZES = {"cpu": (1, 8), "cuda": (32, 256)}


def rows(device: str) -> Iterator[Row]:
    tolerance, scale = TOLERANCES[DTYPES[device]], SCALES[device]
    for preset, (_, task, count, _) in _TASKS.items():
        job = device, preset, count * scale
        peers = [
            Contestant(f"transformers-{size}", "torch", partial(_their_pipeline, *job, size))
            for size in _BATCH_SIZES[device]
        ]
        ours = Contestant("flaxmodels", "jax", partial(_our_pipeline, *job), ours=True)
        yield Row(task, [ours, *peers], count * scale, tolerance, "texts")
    for preset, (*_, count) in _TASKS.items():
        job = device, preset, count * scale
        ours = Contestant("flaxmodels", "jax", partial(_our_step, *job), ours=True)
        peer = Contestant("transformers", "torch", partial(_their_step, *job))
        yield Row(f"train-{preset}", [ours, peer], count * scale, tolerance, "examples")


def _folder(preset: str) -> str:
    def write(folder: Path) -> None:
        import flaxmodels as fm

        labels = {} if preset == "qa" else {"id2label": dict(enumerate(_LABELS))}
        model = fm.load(MODERNBERT, head=_TASKS[preset][0], **labels)
        if preset == "ner":
            model.tokenizer = model.tokenizer.with_prefix_space()
        model.save(folder, overwrite=True)

    return str(written_once(f"head-{preset}", write))


def _records(preset: str, count: int) -> Records:
    texts = sentences(count, 2, 0)
    if preset == "classify":
        return [{"text": text, "label": _LABELS[len(text) % 3]} for text in texts]
    if preset == "ner":
        return [
            {"tokens": text.split(), "tags": [_LABELS[len(word) % 3] for word in text.split()]}
            for text in texts
        ]
    return [
        {"question": question, "context": context, "answers": [context.split()[0]]}
        for question, context in zip(sentences(count, 1, 1), sentences(count, 9, 2), strict=True)
    ]


def _inputs(preset: str, count: int) -> list[Any]:
    if preset == "qa":
        return [(record["question"], record["context"]) for record in _records(preset, count)]
    return sentences(count, 2, 0)


def _scores(results: list[Any]) -> np.ndarray:
    listed = (result if isinstance(result, list) else [result] for result in results)
    return np.array([each["score"] for result in listed for each in result])


def _our_pipeline(device: str, preset: str, count: int) -> Call:
    import flaxmodels as fm

    options = {"dtype": DTYPES[device], "attention": our_attention()}
    options |= {"ignore_labels": []} if preset == "ner" else {}
    pipe, inputs = (
        fm.pipeline(_TASKS[preset][1], _folder(preset), **options),
        _inputs(preset, count),
    )
    return lambda: _scores(pipe(inputs))


def _their_pipeline(device: str, preset: str, count: int, batch_size: int) -> Call:
    import transformers

    inputs = _inputs(preset, count)
    if preset == "qa":
        model, tokenizer = _their_model(preset, DTYPES[device])
        answer = partial(_answer_scores, model.to(device), tokenizer)
        starts = range(0, count, batch_size)
        return lambda: np.concatenate([answer(inputs[at : at + batch_size]) for at in starts])
    options = {"dtype": DTYPES[device], "device": device, "batch_size": batch_size}
    options |= {"ignore_labels": []} if preset == "ner" else {}
    pipe = transformers.pipeline(_TASKS[preset][1], _folder(preset), **options)
    return lambda: _scores(pipe(inputs))


def _their_model(preset: str, dtype: str) -> tuple[Any, Any]:
    import transformers

    kind = getattr(transformers, f"AutoModelFor{_TASKS[preset][0].title().replace('-', '')}")
    folder = _folder(preset)
    return kind.from_pretrained(folder, dtype=dtype), transformers.AutoTokenizer.from_pretrained(
        folder
    )


def _answer_scores(model: Any, tokenizer: Any, pairs: list[tuple[str, str]]) -> np.ndarray:
    """The probability of each pair's likeliest span of up to 30 tokens."""
    import torch

    batch = tokenizer(pairs, padding=True, return_tensors="pt")
    allowed = torch.tensor([[x == 1 for x in batch.sequence_ids(n)] for n in range(len(pairs))])
    allowed[:, 0] = True
    with torch.inference_mode():
        output = model(batch.input_ids.to(model.device), batch.attention_mask.to(model.device))
    starts, ends = (
        x.float().cpu().masked_fill(~allowed, -torch.inf).softmax(-1) for x in output[:2]
    )
    return (starts[:, 1:, None] * ends[:, None, 1:]).triu().tril(29).amax((1, 2)).numpy()


def _our_step(device: str, preset: str, count: int) -> Call:
    return objectives.ours(device, preset, _folder(preset), partial(_records, preset, count), {})


def _their_step(device: str, preset: str, count: int) -> Call:
    import torch

    (model, tokenizer), records = _their_model(preset, "float32"), _records(preset, count)
    encode = partial(tokenizer, padding=True, return_tensors="pt")
    if preset == "classify":
        batch = encode([record["text"] for record in records])
        labels = [_LABELS.index(record["label"]) for record in records]
    elif preset == "ner":
        batch, labels = encode([each["tokens"] for each in records], is_split_into_words=True), []
        for row, record in enumerate(records):
            tags = {batch.word_to_tokens(row, n).start: tag for n, tag in enumerate(record["tags"])}
            places = range(batch.input_ids.shape[1])
            labels.append([_LABELS.index(tags[at]) if at in tags else -100 for at in places])
    else:
        batch = encode(_inputs(preset, count))
        labels = [
            [batch.char_to_token(row, at, 1) for at in (0, len(record["answers"][0]) - 1)]
            for row, record in enumerate(records)
        ]
    ids, mask, targets = (
        x.to(device) for x in (batch.input_ids, batch.attention_mask, torch.tensor(labels))
    )

    def loss() -> Any:
        if preset != "qa":
            return model(ids, mask, labels=targets).loss
        # transformers' own loss counts the padding among the places for an answer.
        logits = torch.stack(model(ids, mask)[:2], -1).masked_fill(mask[..., None] == 0, -torch.inf)
        return torch.nn.functional.cross_entropy(logits, targets)

    return objectives.torch_step(device, model, loss)
