"""One face for tokenizers 0.23, whose options are state, and 1.0, which takes them per call."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tokenizers

from flaxmodels.errors import UserError

TextOrPair = str | tuple[str, str]

_COMPILES = hasattr(tokenizers, "CompiledTokenizer")


class Truncation(NamedTuple):
    max_length: int
    strategy: str
    direction: str


@contextlib.contextmanager
def refusing(what: str, remedy: str = "") -> Iterator[None]:
    """Turns the library's failures into `UserError`. It raises bare `Exception`, or panics."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise UserError(f"{what}: {str(error)[:300].rstrip('.')}. {remedy}".strip()) from error


class Backend:
    """A parsed tokenizer.json, whose own padding and truncation settings are ignored."""

    def __init__(self, definition: str) -> None:
        with refusing("Cannot read tokenizer.json", "Download or copy it again."):
            library: Any = tokenizers.Tokenizer.from_str(definition)
            self.library = library.compile() if _COMPILES else library
        self._lock = threading.Lock()
        if not _COMPILES:
            self.library.no_padding()

    @functools.cached_property
    def size(self) -> int:
        # 1.0's get_vocab_size counts twice an added token that is in the vocabulary too.
        return max(self.library.get_vocab().values(), default=-1) + 1

    @functools.cached_property
    def special_ids(self) -> list[int]:
        library = self.library
        added = library.added_tokens if _COMPILES else library.get_added_tokens_decoder()
        return [number for number, token in added.items() if token.special]

    @refusing("Cannot tokenize")
    def encode(
        self,
        inputs: Sequence[TextOrPair],
        add_special_tokens: bool,
        split_special_tokens: bool,
        truncation: Truncation | None,
    ) -> list[Any]:
        """Returns one of the library's encodings for each of `inputs`."""
        if _COMPILES:
            return self.library.encode_batch(
                inputs,
                add_special_tokens=add_special_tokens,
                encode_special_tokens=split_special_tokens,
                padding=None,
                truncation=truncation and vars(tokenizers)["Truncation"](*truncation),
            )
        with self._lock:
            self.library.encode_special_tokens = split_special_tokens
            if truncation:
                self.library.enable_truncation(**truncation._asdict())
            else:
                self.library.no_truncation()
            return self.library.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)
