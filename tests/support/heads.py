"""What transformers and a few plain loops make of tagging and answering, as references."""

import pytest

from flaxmodels.targets.answers import LONGEST_ANSWER

torch = pytest.importorskip("torch")

TAGS = ["O", "B-X", "I-X", "B-Y", "I-Y"]


def word_logits(model, tokenizer, words):
    """Returns the logits [words, tags] at each word's first token."""
    encoding = tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
    owners = encoding.word_ids()
    return model(encoding.input_ids).logits[0, [owners.index(n) for n in range(len(words))]]


def question_windows(tokenizer, question, context, length, stride):
    """Yields each window's ids, and the (position, start, end) of its context's tokens."""
    encoding = tokenizer(
        question.strip(),
        context,
        truncation="only_second",
        max_length=length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    for row, ids in enumerate(encoding.input_ids):
        places = enumerate(
            zip(encoding.sequence_ids(row), encoding.offset_mapping[row], strict=True)
        )
        yield torch.tensor([ids]), [(at, *span) for at, (text, span) in places if text == 1]


def answer_loss(model, tokenizer, record, length, stride):
    """Yields the loss of each window of a `readers.Question`."""
    for ids, tokens in question_windows(tokenizer, record.question, record.context, length, stride):
        ends = [0, 0]
        for text, start in record.answers[:1]:
            first = [at for at, begin, end in tokens if begin <= start < end]
            last = [at for at, begin, end in tokens if begin < start + len(text) <= end]
            ends = [first[0], last[-1]] if first and last else ends
        starts, stops = torch.tensor(ends)[:, None]
        yield model(ids, start_positions=starts, end_positions=stops).loss


@torch.inference_mode()
def scored_answers(model, tokenizer, question, context, length, stride, normalised=False):
    """Returns the score of no answer, and every (score, answer), the best first."""
    absent, found = [], []
    for ids, tokens in question_windows(tokenizer, question, context, length, stride):
        output, allowed = model(ids), [0, *(at for at, _, _ in tokens)]
        logits = torch.cat([output.start_logits, output.end_logits])
        starts, ends = (logits - normalised * logits[:, allowed].logsumexp(-1, True)).tolist()
        absent.append(starts[0] + ends[0])
        for number, (first, start, _) in enumerate(tokens):
            for last, _, end in tokens[number : number + LONGEST_ANSWER]:
                found.append((starts[first] + ends[last], start, end))
    found.sort(reverse=True)
    answers = ((score, context[start:end].strip()) for score, start, end in found[:50])
    return min(absent), [each for each in answers if each[1]]
