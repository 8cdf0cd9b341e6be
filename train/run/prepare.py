"""Settles a new run's model, tokenizer and token stores in its folder, and reads them back."""

import logging
import os
from collections.abc import Iterator

import jax
from etils import epath

from flaxmodels.configs import ModelConfig
from flaxmodels.configs.run import RunConfig
from flaxmodels.errors import UserError
from flaxmodels.io.folders import open_folder
from flaxmodels.io.layout import CONFIG, GENERATION_CONFIG
from flaxmodels.io.writing import json_bytes, staged_folder, write_file
from flaxmodels.loading.loader import usage_files
from flaxmodels.models import model_class, param_shapes
from flaxmodels.tokenizer import Tokenizer
from flaxmodels.train.cluster import run_mesh
from flaxmodels.train.data import manifest
from flaxmodels.train.data.bpe import train_tokenizer
from flaxmodels.train.data.documents import read_pieces
from flaxmodels.train.data.layout import BatchLayout
from flaxmodels.train.data.rows import Rows
from flaxmodels.train.data.sources import SourceFiles, open_stores, source_to_tokenize
from flaxmodels.train.data.stream import Corpus
from flaxmodels.train.data.tokenizing import tokenize
from flaxmodels.train.frozen import read_config
from flaxmodels.train.model_configs import model_config
from flaxmodels.train.objectives import (
    RecordObjective,
    SpecialTokens,
    make_objective,
    objective_class,
)
from flaxmodels.train.planning.limits import check_memory, check_step
from flaxmodels.train.run.feeds import read_sources
from flaxmodels.train.run.folder import RunFolder
from flaxmodels.train.run.start import Start

_logger = logging.getLogger(__name__)

_TOKENIZER_SAMPLE_CHARACTERS = 10_000_000


def prepare(start: Start, run: RunFolder) -> None:
    """Writes `model/` and any `tokenized/` into `run`, for a `start` that does not resume it.

    They replace those of an earlier attempt, which saved no step.
    """
    config, origin = start.config, start.model_source
    for folder in (run.model, run.tokenized):
        folder.rmtree(missing_ok=True)
    run.teacher.unlink(missing_ok=True)
    _check_keys(config)
    kind = objective_class(config)
    started = read_config(origin) if origin else None
    model = model_config(config, started)
    # Said now, and not after minutes of tokenizing.
    layout = BatchLayout(config.batch_size, config.accumulation, run_mesh(config, model))
    check_step(config, model, layout)
    check_memory(config, model, layout)
    if started:
        _check_same_weights(config, started, model)
    if config.lora.export == "adapter" and config.init and open_folder(config.init).orbax_params:
        raise UserError(
            f"PEFT cannot read {config.init}, which is in Orbax's format. Convert it, or set "
            "lora.export=merged."
        )

    sources, records = {}, []
    if issubclass(kind, RecordObjective):
        records = [x for *_, kept, apart in read_sources(config, kind) for x in (*kept, *apart)]
    else:
        sources = _text_sources(config, run)
    training = [source for name, source in sources.items() if name != "eval"]
    tokenizer = kind.fitted_tokenizer(_tokenizer(config, origin, training, model.vocab_size))
    model = _fitted(model, tokenizer, config, is_new=started is None)
    model = kind.fitted(config, model, tokenizer, records)
    if config.branch and started and model.id2label != started.id2label:
        raise UserError("A branch cannot change the labels. Use init to take the weights alone.")
    if sources:
        special_tokens(tokenizer)
        _write_stores(config, run, sources, tokenizer)
    if config.teacher:
        write_file(run.teacher, json_bytes(read_config(config.teacher).to_dict()))
    files = _usage_files(config, model, tokenizer, origin) | tokenizer.files()
    with staged_folder(run.model, {**files, CONFIG: json_bytes(model.to_dict())}):
        pass


def read_model(run: RunFolder) -> tuple[ModelConfig, Tokenizer]:
    """Returns the model config and the tokenizer of a prepared `run`."""
    if not run.model.exists():
        raise UserError(f"{run.model} is missing. Restore it, or give a new out.")
    return read_config(os.fspath(run.model)), Tokenizer.load(run.model)


def special_tokens(tokenizer: Tokenizer) -> SpecialTokens:
    """Returns the ids of `tokenizer` that pretraining's batches need."""
    bos_id = tokenizer.cls_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id
    if bos_id is None:
        raise UserError("The tokenizer needs a bos_token or cls_token.")
    return SpecialTokens(bos_id, tokenizer.mask_token_id, tuple(tokenizer.all_special_ids))


def open_corpus(config: RunConfig, run: RunFolder, tokenizer: Tokenizer) -> Corpus:
    """Opens the stores of `run`, which `tokenizer` must have made, as `config` mixes them."""
    weights = [weight for _, weight in config.data.train_sources]
    names = [f"train-{number}" for number in range(len(weights))]
    stores = run.listed_stores(names)
    fingerprint, bos_id = manifest.fingerprint(tokenizer), special_tokens(tokenizer).bos_id

    def rows(name: str) -> Rows:
        found = Rows(
            open_stores(stores[name], fingerprint), config.data.length, bos_id, len(tokenizer)
        )
        if not found:
            patterns = config.data.eval if name == "eval" else config.data.train
            raise UserError(f"A source has no text in it: {patterns}.")
        return found

    training = list(zip(map(rows, names), weights, strict=True))
    held_out = rows("eval") if "eval" in stores else None
    return Corpus(training, config.seed, held_out, config.data.holdout)


def _check_keys(config: RunConfig) -> None:
    """Records and documents each have keys that the other would silently ignore."""
    name, data = config.objective.name, config.data
    if not issubclass(objective_class(config), RecordObjective):
        if data.columns or not data.shuffle:
            raise UserError(
                f"data.columns and data.shuffle are for records, and {name} reads documents: "
                "data.text_field names their column."
            )
    elif data.text_field != "text":
        raise UserError(
            f"data.text_field is for documents, and {name} reads records: set "
            f"data.columns.ROLE={data.text_field}, with a role such as text."
        )
    elif not (config.tokenizer or config.init or config.branch):
        raise UserError("Set init to the model to fine-tune, or tokenizer for a new model.")


def _usage_files(
    config: RunConfig, model: ModelConfig, tokenizer: Tokenizer, origin: str | None
) -> dict[str, bytes]:
    """How the trained model is to pool or generate, which holds for an unfinished run too."""
    inherited = usage_files(open_folder(origin)) if origin else {}
    kind, files = objective_class(config), {}
    if kind.head == "causal-lm" and GENERATION_CONFIG in inherited:
        files[GENERATION_CONFIG] = inherited[GENERATION_CONFIG]
    if issubclass(kind, RecordObjective):
        files |= make_objective(config, model, SpecialTokens(), inherited).export_files(tokenizer)
    return files


def _text_sources(config: RunConfig, run: RunFolder) -> dict[str, SourceFiles]:
    run.tokenized.mkdir(parents=True, exist_ok=True)
    training = enumerate(config.data.train_sources)
    named = {f"train-{number}": patterns for number, (patterns, _) in training}
    if config.data.eval:
        named["eval"] = config.data.eval_patterns
    return {name: source_to_tokenize(x, run.root, run.tokenized) for name, x in named.items()}


def _write_stores(
    config: RunConfig, run: RunFolder, sources: dict[str, SourceFiles], tokenizer: Tokenizer
) -> None:
    stores = {}
    for name, source in sources.items():
        stores[name] = [os.fspath(path) for path in source.stores]
        if source.documents:
            folder, field = run.tokenized / name, config.data.text_field
            made = tokenize(source.documents, folder, tokenizer, text_field=field)
            stores[name].append(f"{name}/{epath.Path(made.store).name}.bin")
    write_file(run.sources, json_bytes(stores))


def _check_same_weights(config: RunConfig, started: ModelConfig, model: ModelConfig) -> None:
    def shapes(each: ModelConfig) -> object:
        tree = param_shapes(model_class(each, objective_class(config).head)(each))
        return jax.tree.map(lambda leaf: leaf.shape, tree)

    if started != model and shapes(started) != shapes(model):
        before, after = started.to_dict(), model.to_dict()
        keys = [f"model.{key}" for key in config.model if before.get(key) != after.get(key)]
        raise UserError(f"The weights to start from do not fit {', '.join(keys)}.")


def _tokenizer(
    config: RunConfig, origin: str | None, training: list[SourceFiles], vocab_size: int
) -> Tokenizer:
    if source := config.tokenizer or origin or config.teacher:
        return Tokenizer.load(source)
    if any(each.stores for each in training):
        raise UserError("data.train has token stores: set tokenizer to the one that made them.")
    files = [path for each in training for path in each.documents]

    def sample() -> Iterator[str]:
        left = _TOKENIZER_SAMPLE_CHARACTERS
        for number, path in enumerate(files):
            goal = left - left // (len(files) - number)
            for text, _ in read_pieces(path, config.data.text_field):
                yield text
                if (left := left - len(text)) <= goal:
                    break

    _logger.info("Learning a tokenizer of up to %d tokens from the text.", vocab_size)
    return train_tokenizer(sample(), vocab_size)


def _fitted(
    model: ModelConfig, tokenizer: Tokenizer, config: RunConfig, is_new: bool
) -> ModelConfig:
    """A new model takes its vocabulary's size and special ids from the tokenizer."""
    head = objective_class(config).head
    changes = {"architectures": [model_class(model, head).__name__]}
    if is_new:
        names = [key for key in model.to_dict() if key.endswith("_token_id")]
        names = [name for name in names if name not in config.model and hasattr(tokenizer, name)]
        ids = {name: getattr(tokenizer, name) for name in names}
        # A table larger than a given tokenizer is padding for speed, which the user has asked for.
        padded = model.vocab_size if config.tokenizer and "vocab_size" in config.model else 0
        return model.replace(**changes, **ids, vocab_size=max(len(tokenizer), padded))
    # Gemma 3's text models lack the last token of their tokenizer, which stands for an image.
    last_token = tokenizer.convert_ids_to_tokens(len(tokenizer) - 1)
    ends_in_image = last_token == tokenizer.config.get("image_token")
    if len(tokenizer) - ends_in_image > model.vocab_size:
        raise UserError(
            f"The tokenizer has {len(tokenizer)} tokens, and the model only {model.vocab_size}."
        )
    return model.replace(**changes)
