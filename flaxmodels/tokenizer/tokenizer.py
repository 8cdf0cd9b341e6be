"""The tokenizer: a tokenizer.json, and the settings that transformers keeps beside it."""

import functools
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import tokenizers

from flaxmodels.configs.errors import UserError, check_choice
from flaxmodels.configs.fields import Size, checked
from flaxmodels.convert.folders import CONFIG, HUB_OPTIONS, Folder, as_path, json_bytes, open_folder
from flaxmodels.convert.staging import staged_folder
from flaxmodels.tokenizer.backend import Backend, TextOrPair, Truncation
from flaxmodels.tokenizer.encoding import BatchEncoding, located_rows, padded
from flaxmodels.tokenizer.frames import Frame, Tokens, kept_spans
from flaxmodels.tokenizer.offsets import Spellings
from flaxmodels.tokenizer.portable import portable

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_SETTINGS = (
    "padding_side",
    "truncation_side",
    "model_max_length",
    "split_special_tokens",
    "chat_template",
    *(f"{role}_token" for role in _ROLES),
)
_STRATEGIES = ("longest_first", "only_first", "only_second")
# transformers writes 1e30 for a tokenizer without a limit.
_NO_LIMIT = 10**18


class _SpecialToken:
    """The text of the special token that the attribute is named for, or None."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tokenizer: "Tokenizer", owner: type) -> str | None:
        token = tokenizer.config.get(self._name)
        return token.get("content") if isinstance(token, dict) else token

    def __set__(self, tokenizer: "Tokenizer", token: str | None) -> None:
        if token is not None:
            tokenizer._check_known(self._name, token)
        tokenizer.config[self._name] = token


class _SpecialTokenId:
    """The id of the special token that the attribute is named for, or None."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._token_name = name.removesuffix("_id")

    def __get__(self, tokenizer: "Tokenizer", owner: type) -> int | None:
        token = getattr(tokenizer, self._token_name)
        return None if token is None else tokenizer.convert_tokens_to_ids(token)

    def __set__(self, tokenizer: "Tokenizer", token_id: int | None) -> None:
        if token_id is not None and not 0 <= token_id < len(tokenizer):
            raise UserError(f"{self._token_name}_id {token_id} is outside the vocabulary.")
        token = None if token_id is None else tokenizer.convert_ids_to_tokens(token_id)
        setattr(tokenizer, self._token_name, token)


class _Setting:
    """The key of tokenizer_config.json that the attribute is named for, held to a type."""

    def __init__(self, annotation: Any, default: Any) -> None:
        self._annotation, self._default = annotation, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tokenizer: "Tokenizer", owner: type) -> Any:
        value = tokenizer.config.get(self._name)
        return self._default if value is None else checked(self._name, value, self._annotation)

    def __set__(self, tokenizer: "Tokenizer", value: Any) -> None:
        tokenizer.config[self._name] = checked(self._name, value, self._annotation | None)


class Tokenizer:
    """Encodes and decodes as transformers' tokenizers do, on tokenizers 0.23 and 1.0.

    Args:
        definition: a `tokenizers.Tokenizer`, or the text of a tokenizer.json.
        **config: the keys of tokenizer_config.json, such as `mask_token`, `pad_token`,
            `model_max_length`, `padding_side` and `chat_template`.
    """

    bos_token, bos_token_id = _SpecialToken(), _SpecialTokenId()
    eos_token, eos_token_id = _SpecialToken(), _SpecialTokenId()
    unk_token, unk_token_id = _SpecialToken(), _SpecialTokenId()
    sep_token, sep_token_id = _SpecialToken(), _SpecialTokenId()
    pad_token, pad_token_id = _SpecialToken(), _SpecialTokenId()
    cls_token, cls_token_id = _SpecialToken(), _SpecialTokenId()
    mask_token, mask_token_id = _SpecialToken(), _SpecialTokenId()
    padding_side = _Setting(Literal["right", "left"], "right")
    truncation_side = _Setting(Literal["right", "left"], "right")
    split_special_tokens = _Setting(bool, False)
    chat_template = _Setting(str | list[dict[str, str]], None)

    def __init__(self, definition: str | tokenizers.Tokenizer, /, **config: Any) -> None:
        if not isinstance(definition, str):
            definition = portable(definition.to_str())
        self.definition = definition
        # Under this class transformers takes tokenizer.json as it is, and rebuilds nothing.
        self.config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
        # transformers' classes for these families say so, and their files need not.
        if str(self.config["tokenizer_class"]).startswith(("Gemma", "Llama")):
            self.config.setdefault("padding_side", "left")
        self._backend = Backend(definition)
        for name, token in self.special_tokens_map.items():
            self._check_known(name, token)

    @classmethod
    def load(cls, source: str | os.PathLike[str], **options: Any) -> Self:
        """Reads the tokenizer of a hub id, a model's folder or a run folder.

        `options` are huggingface_hub's, as in `flaxmodels.load`, and attributes to set, such as
        `padding_side`.
        """
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        for name in options:
            check_choice("A tokenizer's setting", name, _SETTINGS)
        tokenizer = cls.from_folder(open_folder(source, **hub_options))
        for name, value in options.items():
            setattr(tokenizer, name, value)
        return tokenizer

    @classmethod
    def from_folder(cls, folder: Folder) -> Self:
        config = folder.read_json("special_tokens_map.json", {})
        config |= folder.read_json("tokenizer_config.json", {})
        if folder.has("chat_template.jinja"):
            config["chat_template"] = folder.read_text("chat_template.jinja")
        config.pop("auto_map", None)  # It names code, which is never carried along.
        return cls(folder.read_text("tokenizer.json"), **config)

    def files(self) -> dict[str, bytes]:
        """The files from which transformers' AutoTokenizer loads this tokenizer, by name."""
        return {
            "tokenizer.json": self.definition.encode(),
            "tokenizer_config.json": json_bytes(self.config),
        }

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes `files()` as a new folder; `overwrite` lets it replace a saved tokenizer.

        A model's folder is never changed. That it holds this tokenizer already is no error, since
        scripts for transformers save a model and then its tokenizer in one place.
        """
        files, target = self.files(), as_path(folder)
        if not (target / CONFIG).exists():
            with staged_folder(folder, files, overwrite):
                return
        for name, content in files.items():
            if not (target / name).exists() or (target / name).read_bytes() != content:
                raise UserError(
                    f"{folder} holds a model, without this tokenizer. Give a new folder, or set "
                    "m.tokenizer and save the model."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.definition,), {"config": self.config}

    def __len__(self) -> int:
        """How many embedding rows the ids need, those of added tokens included."""
        return self._backend.size

    @property
    def vocab_size(self) -> int:
        """The size of the vocabulary without the tokens added to it. `len` counts those too."""
        return len(self._backend.library.get_vocab(with_added_tokens=False))

    @property
    def special_tokens_map(self) -> dict[str, str]:
        tokens = {f"{role}_token": getattr(self, f"{role}_token") for role in _ROLES}
        return {name: token for name, token in tokens.items() if token is not None}

    @property
    def all_special_ids(self) -> list[int]:
        added = self._backend.library.get_added_tokens_decoder()
        named = self.convert_tokens_to_ids(list(self.special_tokens_map.values()))
        return sorted({*named, *(i for i, token in added.items() if token.special)})

    @property
    def model_max_length(self) -> int | None:
        limit = checked("model_max_length", self.config.get("model_max_length") or _NO_LIMIT, float)
        return int(limit) if limit < _NO_LIMIT else None

    @model_max_length.setter
    def model_max_length(self, limit: int | None) -> None:
        self.config["model_max_length"] = checked("model_max_length", limit, Size | None)

    def get_vocab(self) -> dict[str, int]:
        return self._backend.library.get_vocab()

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of a token, or a list of them; None for a token outside the vocabulary."""
        lookup = self._backend.library.token_to_id
        return lookup(tokens) if isinstance(tokens, str) else [lookup(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: Any) -> Any:
        ids, lookup = np.asarray(ids).tolist(), self._backend.library.id_to_token
        return [lookup(i) for i in ids] if isinstance(ids, list) else lookup(ids)

    def __call__(
        self,
        text: str | Sequence[TextOrPair] | Sequence[Sequence[str]],
        text_pair: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
        *,
        padding: bool | str = False,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        is_split_into_words: bool = False,
        return_offsets_mapping: bool = False,
        return_overflowing_tokens: bool = False,
        stride: int = 0,
        **options: Any,
    ) -> BatchEncoding:
        """Encodes a text, a pair, or a batch of either.

        Args:
            text: a string, or a list of strings or of (first, second) pairs.
            text_pair: the second text, or one for each of `text`.
            padding: True or "longest" pads to the longest row, "max_length" to `max_length`.
            max_length: for padding and truncation; by default `model_max_length`.
            pad_to_multiple_of: rounds the padded length up.
            padding_side: "right" or "left"; by default the tokenizer's own.
            return_tensors: None for lists; "np" or "jax" for int32 arrays [batch, time].
            is_split_into_words: each text is a list of words. The result then has `word_ids`.
            return_offsets_mapping: adds each token's (start, end) in its text or word.
            return_overflowing_tokens: what truncation would cut goes into further rows, each of
                which repeats `stride` tokens, and `overflow_to_sample_mapping` tells their text.
            **options: `truncation`, `add_special_tokens` and `split_special_tokens`, as in
                `encode_batch`.
        """
        check_choice("padding", padding, (False, True, "longest", "max_length", "do_not_pad"))
        check_choice("return_tensors", return_tensors, (None, "np", "jax"))
        side = padding_side or self.padding_side
        check_choice("padding_side", side, ("right", "left"))
        if max_length is not None and not padding:
            options.setdefault("truncation", True)
        if is_split_into_words:
            inputs, is_batch = _word_inputs(text, text_pair)
        else:
            inputs, is_batch = _inputs(text, text_pair), not isinstance(text, str)
        if is_split_into_words or return_offsets_mapping or return_overflowing_tokens:
            overlap = stride if return_overflowing_tokens else None
            columns = self._located(inputs, is_split_into_words, overlap, max_length, **options)
            if not return_offsets_mapping:
                del columns["offset_mapping"]
        else:
            columns = {"input_ids": self.encode_batch(inputs, max_length=max_length, **options)}

        length = 0
        if padding not in (False, "do_not_pad"):
            longest = max(map(len, columns["input_ids"]), default=0)
            length = self._limit(max_length) if padding == "max_length" else longest
            length += -length % (pad_to_multiple_of or 1)
            if self.pad_token_id is None:
                raise UserError("Padding needs a pad token: set tokenizer.pad_token.")
        columns = padded(columns, length, self.pad_token_id, side)
        return BatchEncoding.of(columns, return_tensors, is_batch or return_overflowing_tokens)

    def tokenize(self, text: str, text_pair: str | None = None, **options: Any) -> list[str]:
        """The tokens as the vocabulary spells them, by default without special ones."""
        ids = self.encode(text, text_pair, **{"add_special_tokens": False, **options})
        return self.convert_ids_to_tokens(ids)

    def encode(self, text: str, text_pair: str | None = None, **options: Any) -> list[int]:
        """The ids of one text or pair, under the options of `encode_batch`."""
        check_text(text, "Text 1")
        return self.encode_batch(_inputs(text, text_pair), **options)[0]

    def encode_batch(
        self,
        inputs: Sequence[TextOrPair],
        *,
        add_special_tokens: bool = True,
        split_special_tokens: bool | None = None,
        truncation: bool | str = False,
        max_length: int | None = None,
    ) -> list[list[int]]:
        """The unpadded ids of each text or pair, encoded on all cores.

        Args:
            inputs: strings, or (first, second) pairs of them.
            add_special_tokens: whether to add those that frame a text, such as BOS.
            split_special_tokens: whether a special token's spelling in a text is ordinary text;
                by default as the tokenizer's own setting says.
            truncation: True or "longest_first", "only_first" or "only_second".
            max_length: what truncation keeps, special tokens included.
        """
        cut = self._truncation(truncation, max_length)
        if split_special_tokens is None:
            split_special_tokens = self.split_special_tokens
        try:
            encodings = self._backend.encode(inputs, add_special_tokens, split_special_tokens, cut)
        except Exception as error:  # 0.23 raises no narrower type
            for number, item in enumerate(inputs, 1):
                for text in item if isinstance(item, tuple) and len(item) == 2 else [item]:
                    check_text(text, f"Text {number}")
            raise UserError(f"Cannot tokenize: {error}") from error
        rows = [encoding.ids for encoding in encodings]
        if cut and any(len(row) > cut.max_length for row in rows):
            raise UserError(f"max_length={cut.max_length} leaves no room for the special tokens.")
        return rows

    def locate(self, texts: Sequence[str], **options: Any) -> list[Tokens]:
        """Each text's tokens with their offsets, which take in a token's leading space."""
        rows = self.encode_batch(texts, add_special_tokens=False, **options)
        pairs = zip(texts, rows, strict=True)
        return [Tokens(ids, self._spellings.offsets(text, ids)) for text, ids in pairs]

    def locate_words(self, sentences: Sequence[Sequence[str]], **options: Any) -> list[Tokens]:
        """As `locate`, for texts that are split into words. Each word is encoded alone."""
        for number, sentence in enumerate(sentences, 1):
            if isinstance(sentence, str):
                raise UserError(f"Text {number} must be a list of words, not a string.")
            for word in sentence:
                check_text(word, f"A word of text {number}")
        distinct = list(dict.fromkeys(itertools.chain.from_iterable(sentences)))
        known = dict(zip(distinct, self.locate(distinct, **options), strict=True))

        def joined(words: list[Tokens]) -> Tokens:
            offsets = np.concatenate([np.zeros((0, 2), int), *(word.offsets for word in words)])
            owners = np.repeat(np.arange(len(words)), [len(word.ids) for word in words] or 0)
            return Tokens([number for word in words for number in word.ids], offsets, owners)

        return [joined([known[word] for word in sentence]) for sentence in sentences]

    def frame(self, pair: bool = False) -> Frame:
        """The special tokens that encoding puts around one text, or around a pair."""
        return self._frames[pair]

    def truncated(self, text: TextOrPair, ids: list[int], max_length: int) -> list[int]:
        """What truncation leaves of `ids`, the whole encoding of `text`."""
        if not isinstance(text, str):  # The ids do not tell where the first of a pair ends.
            return self.encode_batch([text], truncation=True, max_length=max_length)[0]
        frame = self.frame()
        body = ids[len(frame.before) : len(ids) - len(frame.after)]
        (kept,) = kept_spans([len(body)], frame, self._truncation(True, max_length))
        return frame.around(body[kept])

    def with_prefix_space(self) -> Self:
        """A tokenizer that encodes a word alone as it does after a space in running text."""
        apart, together = self.locate_words([["a", "a"]])[0].ids, self.locate(["a a"])[0].ids
        if apart == together:
            return self
        spec = json.loads(portable(self.definition))
        changes: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        if (spec.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
            spec["pre_tokenizer"]["add_prefix_space"] = changes["add_prefix_space"] = True
        else:  # There the flag would put a space before each piece, such as a digit.
            steps = [{"type": "Prepend", "prepend": " "}, spec.get("normalizer")]
            spec["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        return type(self)(json.dumps(spec, ensure_ascii=False), **self.config | changes)

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> Any:
        """The text of an id or a row of ids; for a batch of rows, a list of texts."""
        check_choice("clean_up_tokenization_spaces", clean_up_tokenization_spaces, (None, False))
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if not isinstance(ids, Sequence):
            ids = [ids]
        if ids and np.ndim(ids[0]):
            return self.batch_decode(ids, skip_special_tokens)
        if min(ids, default=0) < 0:
            raise UserError(f"Cannot decode the id {min(ids)}.")
        return self._backend.library.decode(ids, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self,
        sequences: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
    ) -> list[str]:
        rows = sequences.tolist() if hasattr(sequences, "tolist") else sequences
        return [self.decode(row, skip_special_tokens, clean_up_tokenization_spaces) for row in rows]

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        chat_template: str | None = None,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        **variables: Any,
    ) -> Any:
        """Renders a list of {"role", "content"} messages, or a batch of lists, and encodes it.

        The template writes every special token, so none is added. Other keywords, such as
        `tools`, reach the template as variables.
        """
        from flaxmodels.tokenizer import chat

        template = chat_template or self.chat_template
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            raise UserError("This tokenizer has no chat template: pass one as chat_template.")
        batched = bool(conversation) and isinstance(conversation[0], list | tuple)
        chats = conversation if batched else [conversation]
        if not all(each and all(isinstance(turn, Mapping) for turn in each) for each in chats):
            raise UserError('A conversation is a list of {"role": ..., "content": ...} messages.')
        variables = {"tools": None, "documents": None, **self.special_tokens_map, **variables}
        variables["add_generation_prompt"] = add_generation_prompt
        texts = [chat.render(template, messages=each, **variables) for each in chats]
        rendered = texts if batched else texts[0]
        if not tokenize:
            return rendered
        encoded = self(
            rendered,
            add_special_tokens=False,
            padding=padding,
            truncation=truncation,
            max_length=max_length,
            return_tensors=return_tensors,
        )
        return encoded if return_dict else encoded.input_ids

    @functools.cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.definition, self.get_vocab())

    @functools.cached_property
    def _frames(self) -> tuple[Frame, Frame]:
        def found(*probes: TextOrPair) -> Frame:
            special, *filled = self.encode_batch(probes)
            first, second = (len(os.path.commonprefix([special, ids])) for ids in filled)  # noqa: RUF071
            return Frame(special[:first], special[first:second], special[second:])

        return found("", "a", "a"), found(("", ""), ("a", ""), ("", "a"))

    def _located(
        self,
        inputs: list[Any],
        in_words: bool,
        stride: int | None,
        max_length: int | None,
        truncation: bool | str = False,
        add_special_tokens: bool = True,
        **options: Any,
    ) -> dict[str, list[Any]]:
        groups = [item if isinstance(item, tuple) else (item,) for item in inputs]
        locate: Any = self.locate_words if in_words else self.locate
        tokens = iter(locate([text for group in groups for text in group], **options))
        frames = [
            self.frame(pair) if add_special_tokens else Frame([], [], []) for pair in (False, True)
        ]
        framed = [([next(tokens) for _ in group], frames[len(group) > 1]) for group in groups]
        return located_rows(framed, self._truncation(truncation, max_length), stride)

    def _truncation(self, truncation: bool | str, max_length: int | None) -> Truncation | None:
        check_choice("truncation", truncation, (False, True, *_STRATEGIES, "do_not_truncate"))
        if truncation in (False, "do_not_truncate"):
            return None
        strategy = truncation if isinstance(truncation, str) else "longest_first"
        return Truncation(self._limit(max_length), strategy, self.truncation_side)

    def _check_known(self, name: str, token: Any) -> None:
        if not isinstance(token, str) or self.convert_tokens_to_ids(token) is None:
            raise UserError(f"The {name} {token!r} is not in the tokenizer's vocabulary.")

    def _limit(self, max_length: int | None) -> int:
        limit = self.model_max_length if max_length is None else max_length
        if limit is None:
            raise UserError("This tokenizer has no model_max_length: pass max_length.")
        if limit < 1:
            raise UserError(f"max_length must be at least 1, not {limit}.")
        return limit


def _inputs(text: Any, text_pair: Any) -> list[Any]:
    """Any of the forms that transformers takes, as a list of texts or of pairs."""
    if isinstance(text, str | bytes) or not isinstance(text, Iterable):
        # As in transformers, an empty second text makes no pair here, though it does in a batch.
        return [text if text_pair in (None, "") else (text, text_pair)]
    if isinstance(text, Mapping):
        raise UserError("Expected a text or a list of texts, not a dict.")
    if text_pair is None:
        return [tuple(item) if isinstance(item, list) else item for item in text]
    if isinstance(text_pair, str) or len(text_pair) != len(texts := list(text)):
        raise UserError("text_pair must hold one text for each of text.")
    return list(zip(texts, text_pair, strict=True))


def _word_inputs(text: Any, text_pair: Any) -> tuple[list[Any], bool]:
    """Lists of words, or pairs of them, and whether they came as a batch."""
    if not isinstance(text, list | tuple):
        raise UserError("With is_split_into_words, a text is a list of words.")
    is_batch = bool(text) and not isinstance(text[0], str)
    if not is_batch:
        text, text_pair = [text], None if text_pair is None else [text_pair]
    if text_pair is None:
        return [list(words) if isinstance(words, tuple) else words for words in text], is_batch
    return _inputs(text, text_pair), is_batch


def check_text(text: Any, name: str) -> None:
    """Refuses what no tokenizer can encode. The message starts with `name`."""
    if not isinstance(text, str):
        raise UserError(f"{name} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not valid Unicode: {error.reason}.") from None
