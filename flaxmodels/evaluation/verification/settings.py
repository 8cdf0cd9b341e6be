"""What a checkpoint says beside its weights that changes its answers, and no layer shows."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from flaxmodels.configs import ModelConfig
from flaxmodels.convert.sentence_transformers import embedding_config
from flaxmodels.errors import UserError
from flaxmodels.io.layout import GENERATION_CONFIG
from flaxmodels.io.reading import parse_json
from flaxmodels.tokenizer import Tokenizer


def settings_of(
    config: ModelConfig, head: str, tokenizer: Tokenizer | None, files: Mapping[str, bytes]
) -> dict[str, Any]:
    """By name, as JSON holds them. `files` are a `LoadedModel`'s."""
    found: dict[str, Any] = {}
    with contextlib.suppress(UserError):  # Modules that we cannot run have nothing to compare.
        found |= dataclasses.asdict(embedding_config(files))
    if head.endswith("classification"):
        found |= {"id2label": config.id2label, "problem_type": config.problem_type}
    if head == "causal-lm":
        stops = parse_json(files.get(GENERATION_CONFIG, b"{}"), GENERATION_CONFIG).get(
            "eos_token_id"
        )
        stops = config.eos_token_id if stops is None else stops
        found["eos_token_id"] = stops if isinstance(stops, list | tuple) else [stops]
        found["chat_template"] = None if tokenizer is None else tokenizer.chat_template
    return json.loads(json.dumps(found, default=dict))
