"""What pipelines share: texts stream in, are packed, run, and come out in their own order."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import jax

from flaxmodels import loading, sharding
from flaxmodels.configs.errors import UserError, check_choice
from flaxmodels.inference import jit_inference
from flaxmodels.loading.inputs import max_length
from flaxmodels.loading.loader import Source
from flaxmodels.models import Model
from flaxmodels.models.heads import TaskModel
from flaxmodels.pipelines.packing import Batch, pack
from flaxmodels.pipelines.progress import progress_bar
from flaxmodels.tokenizer.tokenizer import check_text

logger = logging.getLogger(__name__)

# Tokens in a batch for each device: what stays in a CPU's caches, what keeps an accelerator busy.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 16384
# Texts are sorted within a window of so many batches, which bounds the memory that a stream takes.
_WINDOW_BATCHES = 32
_CHARACTERS_PER_TOKEN = 4
_BATCHES_IN_FLIGHT = 2


@dataclasses.dataclass
class Job:
    """What one call does to its texts.

    Attributes:
        launch: starts a batch on the devices. What it returns waits for the batch, and gives a
            result for each of its places.
        limit: the most tokens in a text.
        truncation: whether a longer text is cut, with a warning, and not refused.
        prepare: rewrites a text before it is tokenized.
        check: raises for the ids of a text that cannot be run; it also gets the text's number.
    """

    launch: Callable[[Batch], Callable[[], Iterable[Any]]]
    limit: int
    truncation: bool
    prepare: Callable[[str], str] = str
    check: Callable[[list[int], int], None] | None = None


class Pipeline:
    """A task over a loaded model. A subclass's `stream` builds a `Job` and hands it to `_run`."""

    # The head that the checkpoint must have; None if the task reads the encoder's output.
    head: ClassVar[str | None] = None
    # What `stream` takes beside the keywords in its signature.
    more_keywords: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def load(cls, source: Source, **options: Any) -> loading.LoadedModel:
        """Loads no more of the checkpoint than the task needs, and never draws a head."""
        options.setdefault("head", None if cls.head else "none")
        return loading.load(source, **options)

    def __init__(self, model: loading.LoadedModel, batch_tokens: int | None = None) -> None:
        if self.head not in (None, model.head):
            raise UserError(
                f"This task needs a {self.head} head, but the model is a "
                f"{type(model.model).__name__}."
            )
        if model.tokenizer is None:
            raise UserError("The model has no tokenizer.json, so it cannot read text.")
        if batch_tokens is not None and batch_tokens < 1:
            raise UserError(f"batch_tokens must be at least 1, not {batch_tokens}.")
        self.model, self.tokenizer = model, model.tokenizer
        self.defaults: Mapping[str, Any] = {}  # The keywords of calls that `pipeline` was given.
        self._shards = 1 if model.mesh is None else sharding.batch_shards(model.mesh)
        per_device = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        self.batch_tokens = batch_tokens or per_device * self._shards

    def _limit(self, asked: int | None, default: int | None = None) -> int:
        most = max_length(self.model.config)
        if asked is not None and not 1 <= asked <= most:
            raise UserError(f"max_length must be from 1 to {most} for this model, not {asked}.")
        return asked or min(default or most, most)

    def _run(self, texts: Iterable[str], job: Job, progress: bool | None) -> Iterator[Any]:
        """Each text's result, in order. The host prepares a batch while the last one runs."""
        if isinstance(texts, str | bytes | dict) or not isinstance(texts, Iterable):
            raise UserError(f"Expected texts, such as a list, not a {type(texts).__name__}.")
        check_choice("truncation", job.truncation, (False, True))
        running: collections.deque[tuple[list[int], Callable[[], Any]]] = collections.deque()
        finished: dict[int, Any] = {}
        due = 0
        with progress_bar(len(texts) if isinstance(texts, Sized) else None, progress) as advance:
            for item in itertools.chain(self._batches(texts, job), [None]):
                if item is not None:
                    first, batch = item
                    with self.model.under_mesh():
                        wait = job.launch(batch)
                    running.append(([first + place.text for place in batch.places], wait))
                while len(running) > (_BATCHES_IN_FLIGHT - 1 if item else 0):
                    indices, wait = running.popleft()
                    finished.update(zip(indices, wait(), strict=True))
                    advance(len(indices))
                    while due in finished:
                        yield finished.pop(due)
                        due += 1

    def _batches(self, texts: Iterable[str], job: Job) -> Iterator[tuple[int, Batch]]:
        """Each batch, with the index of its window's first text. The next window is tokenized."""
        with ThreadPoolExecutor(1, "tokenizer") as worker:
            windows = (
                (first, worker.submit(self._tokenize, window, first, job))
                for first, window in _windows(texts, self.batch_tokens)
            )
            following = next(windows, None)
            while following:
                (first, ids), following = following, next(windows, None)
                alone = first == 0 and following is None
                for batch in pack(ids.result(), self.batch_tokens, self._shards, alone):
                    yield first, batch

    def _tokenize(self, texts: list[str], first: int, job: Job) -> list[list[int]]:
        texts = [job.prepare(text) for text in texts]
        rows = self.tokenizer.encode_batch(texts)
        if long := [index for index, row in enumerate(rows) if len(row) > job.limit]:
            example = f"Text {first + long[0] + 1} has {len(rows[long[0]])} tokens"
            if not job.truncation:
                raise UserError(
                    f"{example}, and the limit is {job.limit}. Split it, or let it be cut with "
                    "truncation=True (--truncate)."
                )
            others = f", as are {len(long) - 1} more texts" if len(long) > 1 else ""
            logger.warning(f"{example} and is cut to {job.limit}{others}.")
            cut = self.tokenizer.encode_batch(
                [texts[index] for index in long], truncation=True, max_length=job.limit
            )
            for index, row in zip(long, cut, strict=True):
                rows[index] = row
        vocabulary = self.model.config.vocab_size
        for number, row in enumerate(rows, first + 1):
            if not row:
                raise UserError(f"Text {number} has no tokens.")
            if len(self.tokenizer) > vocabulary and max(row) >= vocabulary:
                raise UserError(
                    f"Text {number} has token {max(row)}, but the model knows only {vocabulary}. "
                    "The tokenizer is another model's."
                )
            if job.check:
                job.check(row, number)
        return rows


def _windows(texts: Iterable[str], batch_tokens: int) -> Iterator[tuple[int, list[str]]]:
    """Runs of texts, each with the index of its first."""
    window: list[str] = []
    first = tokens = 0
    for index, text in enumerate(texts):
        check_text(text, f"Text {index + 1}")
        if tokens >= _WINDOW_BATCHES * batch_tokens:
            yield first, window
            window, first, tokens = [], index, 0
        window.append(text)
        tokens += len(text) // _CHARACTERS_PER_TOKEN + 2
    if window:
        yield first, window


def encode(model: Model, params: Any, input_ids: jax.Array, segment_ids: jax.Array) -> jax.Array:
    """The final hidden states [rows, length, width] of a batch, whatever the model's head."""
    method = "encode" if isinstance(model, TaskModel) else None
    output: Any = model.apply({"params": params}, input_ids, segment_ids=segment_ids, method=method)
    return output.last_hidden_state


compiled_encode = jit_inference(encode, static_argnums=0)
