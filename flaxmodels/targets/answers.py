"""Answers as spans of tokens: the rows of a question, their targets, and the likeliest spans."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from flaxmodels.errors import UserError
from flaxmodels.readers import Question
from flaxmodels.targets.windows import TextWindow, windows
from flaxmodels.targets.words import trimmed
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.tokenizer.frames import Frame

# As in BERT's recipe for SQuAD.
USUAL_LENGTH, LONGEST_ANSWER = 384, 30
# The position in a row that stands for "not in this window".
NO_ANSWER = 0


class Passage(NamedTuple):
    """A context with its tokens' offsets, in windows that each start with the question."""

    context: str
    offsets: np.ndarray
    windows: list[TextWindow]


class Span(NamedTuple):
    """Characters of a context. The empty one says that there is no answer."""

    score: float
    start: int
    end: int


def passages(
    tokenizer: Tokenizer,
    pairs: Sequence[tuple[str, str]],
    names: Sequence[str],
    limit: int,
    stride: int,
) -> Iterator[Passage]:
    """Yields a passage for each (question, context) in `pairs`. Errors call them by `names`."""
    asked = tokenizer.encode_batch([text.strip() for text, _ in pairs], add_special_tokens=False)
    contexts = list(dict.fromkeys(context for _, context in pairs))
    located = dict(zip(contexts, tokenizer.locate(contexts), strict=True))
    special = tokenizer.frame(pair=True)
    for question, (_, context), name in zip(asked, pairs, names, strict=True):
        frame = Frame([*special.before, *question, *special.between], [], special.after)
        if not question:
            raise UserError(f"{name}: the question is empty.")
        if frame.size >= limit:
            raise UserError(
                f"{name}: the question has {len(question)} tokens, which leaves no room for its "
                f"context in {limit}. Allow a greater length."
            )
        ids, offsets, _ = located[context]
        yield Passage(context, offsets, windows(ids, frame, limit, stride))


def answer_positions(question: Question, passage: Passage) -> list[tuple[int, int]]:
    """Returns the first answer's first and last position in each window that has all of it."""
    absent = NO_ANSWER, NO_ANSWER
    if not question.answers:
        return [absent] * len(passage.windows)
    start, end = _characters(question)
    tokens = np.flatnonzero((passage.offsets[:, 1] > start) & (passage.offsets[:, 0] < end))
    if not tokens.size:
        raise UserError(f"{question.place}: the tokenizer has no token for the answer.")
    return [
        (int(window.position(tokens[0])), int(window.position(tokens[-1])))
        if window.seen.start <= tokens[0] and tokens[-1] < window.seen.stop
        else absent
        for window in passage.windows
    ]


def ranked_spans(
    passage: Passage, scores: Sequence[np.ndarray], longest: int, may_be_absent: bool
) -> Iterator[Span]:
    """Yields spans of at most `longest` tokens, by the sum of their ends' scores, best first.

    Args:
        passage: the context.
        scores: [row, 2] for each of its windows, for the start and the end of an answer.
        longest: the most tokens in an answer.
        may_be_absent: whether "no answer" competes, with its score in the least willing window.
    """
    totals, firsts = [np.zeros((0, longest))], [np.zeros(0, int)]
    for window, own in zip(passage.windows, scores, strict=True):
        starts, ends = window.part(own, window.seen).T
        ends = np.append(ends, np.full(longest - 1, -np.inf))
        totals.append(starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, longest))
        firsts.append(np.arange(window.seen.start, window.seen.stop))
    total, first = np.concatenate(totals).ravel(), np.concatenate(firsts)
    absent = Span(float(min((own[NO_ANSWER].sum() for own in scores), default=0)), 0, 0)
    has_spans = False
    for choice in _descending(total):
        if not np.isfinite(total[choice]):
            break
        token, further = first[choice // longest], choice % longest
        start, end = passage.offsets[token, 0], passage.offsets[token + further, 1]
        span = Span(float(total[choice]), *trimmed(passage.context, int(start), int(end)))
        if span.start < span.end:
            if may_be_absent and absent.score > span.score:
                may_be_absent = False
                yield absent
            has_spans = True
            yield span
    if may_be_absent or not has_spans:
        yield absent


def best_answer(passage: Passage, logits: Sequence[np.ndarray], may_be_absent: bool) -> str:
    """Returns the answer that SQuAD's recipe gives: the span with the greatest sum of `logits`."""
    spans = ranked_spans(passage, logits, LONGEST_ANSWER, may_be_absent)
    _, start, end = next(spans)
    return passage.context[start:end]


def _descending(values: np.ndarray) -> Iterator[int]:
    """Indices by value. Most callers stop at the first, which needs no sorting."""
    if values.size:
        yield int(values.argmax())
        yield from np.argsort(-values, kind="stable")[1:].tolist()


def _characters(question: Question) -> tuple[int, int]:
    """Where the first answer is: its occurrence nearest to the offset that the file gives."""
    (text, given), context = question.answers[0], question.context
    near = max(given or 0, 0)
    nearest = context.rfind(text, 0, near + len(text)), context.find(text, near)
    found = [at for at in nearest if at >= 0]
    if not found:
        raise UserError(f"{question.place}: the answer {text[:60]!r} is not in the context.")
    start = min(found, key=lambda at: abs(at - near))
    return trimmed(context, start, start + len(text))
