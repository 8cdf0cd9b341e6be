"""From a growing list of tokens to a growing text that never has to be taken back."""

from collections.abc import Sequence

from flaxmodels.tokenizer import Tokenizer

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CONTEXT = 8


class IncrementalDecoder:
    """Holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stop_strings: Sequence[str]
    ) -> None:
        self._tokenizer, self._stop_strings = tokenizer, stop_strings
        # Tokens are decoded after the last finished ones, as a first token may lose its space.
        suffixes = (list(prompt[-size:]) for size in range(1, _LONGEST_CONTEXT + 1))
        self._context = next((ids for ids in suffixes if self._is_whole(ids)), [])
        self._waiting: list[int] = []
        self._held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        """Returns the text that `token` makes final."""
        self._waiting.append(token)
        piece = self._waiting_text()
        if not piece.endswith(_PART_OF_A_CHARACTER):
            self._context, self._waiting = self._waiting if piece else self._context, []
            return self._release(piece)
        # The token may still complete a stop string, ahead of its unfinished character.
        whole = piece.rstrip(_PART_OF_A_CHARACTER)
        completes = any(stop in self._held + whole for stop in self._stop_strings)
        return self._release(whole) if completes else ""

    def end(self) -> str:
        """Returns the text that is still held back, less an unfinished last character."""
        if self.has_stopped:
            return ""
        return self._held + self._waiting_text().rstrip(_PART_OF_A_CHARACTER)

    def _release(self, piece: str) -> str:
        text, stops = self._held + piece, self._stop_strings
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        settled = next(starts, len(text))
        self._held = text[settled:]
        return text[:settled]

    def _waiting_text(self) -> str:
        before, text = self._decode(self._context), self._decode(self._context + self._waiting)
        # One bad byte spoils a whole run of byte tokens, those of the context too.
        return text[len(before) :] if text.startswith(before) else self._decode(self._waiting)

    def _is_whole(self, ids: list[int]) -> bool:
        text = self._decode(ids)
        return bool(text) and _PART_OF_A_CHARACTER not in text

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)
