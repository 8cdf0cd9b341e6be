"""Reads a run's settings from a preset or a YAML file, with overrides by dotted key."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from etils import epath

from flaxmodels.configs.errors import UserError
from flaxmodels.configs.run import REQUIRED, RunConfig, flatten

_PRESETS = Path(__file__).with_name("presets")
_KEYS = [*RunConfig(steps=1).flat()]
# Setting a key of a pair drops what a preset gave for the other.
_PAIRS = {
    "steps": "epochs",
    "init": "branch",
    "optimizer.warmup_steps": "optimizer.warmup_share",
}
_RIVALS = _PAIRS | {second: first for first, second in _PAIRS.items()}
# Sections whose keys are the user's to name.
_OPEN = ("model.", "data.columns.")


class _Loader(yaml.SafeLoader):
    """Reads 3e-4 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def presets() -> list[str]:
    """The names of the presets."""
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def load_run_config(
    source: RunConfig | str | os.PathLike[str], overrides: Iterable[str] | Mapping[str, Any] = ()
) -> RunConfig:
    """A preset by name, or a YAML file, with `key=value` texts or a mapping laid over it."""
    if not isinstance(overrides, Mapping):
        overrides = dict(map(_parse_override, overrides))
    layers = [source.flat()] if isinstance(source, RunConfig) else _read(os.fspath(source), ())
    return _validated(_merged([*layers, flatten(overrides)]))


def to_yaml(config: RunConfig) -> str:
    """A file that `load_run_config` reads back as the same config."""
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def _read(source: str, children: tuple[str, ...]) -> list[dict[str, Any]]:
    """The flat settings of a file, after those of its `base`."""
    preset = source.lower() in presets()
    path = epath.Path(_PRESETS / f"{source.lower()}.yaml" if preset else source).expanduser()
    if not path.exists() or path.is_dir():
        raise UserError(f"{source} is no YAML file, nor a preset: {', '.join(presets())}.")
    if os.fspath(path.resolve()) in children:
        raise UserError(f"{source} is its own base.")
    settings = _parse(path.read_bytes(), source)
    if not isinstance(settings, dict):
        raise UserError(f"{source} must hold `key: value` lines.")
    if (base := settings.pop("base", None)) is None:
        return [flatten(settings)]
    base = base if str(base).lower() in presets() else os.fspath(path.parent / str(base))
    return [*_read(base, (*children, os.fspath(path.resolve()))), flatten(settings)]


def _parse(text: str | bytes, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not text:
        raise UserError(f"A setting is written key=value, not {override!r}.")
    # Plain values stay text until their key gives them a type, so that out=007 names a folder.
    structured = text[0] in "[{" or text == "null" or key.startswith("model.")
    return key, _parse(text, key) if structured else text


def _merged(layers: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    from_scratch: set[str] = set()
    for layer in layers:
        dropped = {_RIVALS.get(key) for key, value in layer.items() if value is not None}
        had_start = merged.get("init") or merged.get("branch")
        merged = {key: value for key, value in merged.items() if key not in dropped} | layer
        from_scratch -= layer.keys()
        if not (had_start or merged.get("init") or merged.get("branch")):
            from_scratch |= {key for key in layer if key.startswith(("model.", "tokenizer"))}
    if (merged.get("init") or merged.get("branch")) in (None, REQUIRED):
        return merged
    # Weights bring their own model and tokenizer, in place of those that a base describes.
    return {key: value for key, value in merged.items() if key not in from_scratch}


def _validated(flat: dict[str, Any]) -> RunConfig:
    import pydantic

    nested: dict[str, Any] = {}
    for key, value in flat.items():
        if key not in _KEYS and not key.startswith(_OPEN):
            inner = [known for known in _KEYS if known.startswith(f"{key}.")]
            if value is None and (inner or f"{key}." in _OPEN):
                continue  # A section whose lines are all commented out.
            near = inner or [known for known in _KEYS if known.endswith(f".{key}")]
            near = near or difflib.get_close_matches(key, _KEYS)
            hint = f"Did you mean {' or '.join(near)}?" if near else "See docs/training.md."
            raise UserError(f"A run has no setting {key}. {hint}")
        *sections, name = key.split(".")
        section = nested
        for step in sections:
            if not isinstance(section.get(step), dict):
                section[step] = {}
            section = section[step]
        section[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return pydantic.TypeAdapter(RunConfig).validate_python(nested)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), UserError):
            raise cause from None
        location = ".".join(map(str, first["loc"]))
        key = next((key for key in _KEYS if f"{location}.".startswith(f"{key}.")), location)
        raise UserError(f"{key}={flat.get(key)}: {first['msg']}.") from None
