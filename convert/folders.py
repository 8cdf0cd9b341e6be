"""A checkpoint's files, wherever they lie: on disk, in a bucket or on the hub."""

import json
import logging
import os
import re
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from etils import epath

from flaxmodels.configs.errors import UserError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ORBAX_PARAMS = "params"
RUN_FILE = "run.json"
RUN_VERSION = 2
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_REQUIRED: Any = object()


class Folder:
    """Files by their names inside one folder. No name reaches outside it.

    Attributes:
        label: what messages call the folder.
        orbax_params: the folder of the weights, if they are in Orbax's format.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.orbax_params: Folder | None = None

    def whole(self) -> Path:
        """A folder on this machine's disk that holds all the files."""
        raise NotImplementedError

    def _fetch(self, name: str) -> Path | None:
        """The file on this machine's disk, or None if the folder has no such file."""
        raise NotImplementedError

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def path(self, name: str) -> Path:
        """Where the file is on disk, once it is downloaded if need be."""
        if (path := self._find(name)) is None:
            raise UserError(f"{self.label} has no {name}.")
        return path

    def read_text(self, name: str) -> str:
        try:
            return self.path(name).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{name} in {self.label} is not UTF-8: {error}") from error

    def read_json(self, name: str, default: Any = _REQUIRED, kind: type = dict) -> Any:
        if default is not _REQUIRED and not self.has(name):
            return default
        try:
            value = json.loads(self.read_text(name))
        except json.JSONDecodeError as error:
            raise UserError(f"{name} in {self.label} is not valid JSON: {error}") from error
        if not isinstance(value, kind):
            raise UserError(f"{name} in {self.label} must hold a JSON {kind.__name__}.")
        return value

    def _find(self, name: str) -> Path | None:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", name):
            raise self._outside(name)
        return self._fetch(str(path))

    def _outside(self, name: str) -> UserError:
        return UserError(f"{name!r} points outside {self.label}, so it is not read.")


class LocalFolder(Folder):
    """Follows links only within `boundary`, and into the hub's cache."""

    def __init__(self, root: Path, boundary: Path) -> None:
        super().__init__(str(root))
        self._root, self._boundary = root.resolve(), boundary.resolve()

    def whole(self) -> Path:
        for name in list_files(epath.Path(self._root)):
            self._fetch(name)
        return self._root

    def _fetch(self, name: str) -> Path | None:
        path = (self._root / name).resolve()
        if not path.is_relative_to(self._boundary) and not _is_hub_blob(path):
            raise self._outside(f"{name} -> {path}")
        return path if path.is_file() else None


def _is_hub_blob(path: Path) -> bool:
    """The hub's cache keeps each file as a link to a blob, its own or one that models share."""
    return any(
        store.name == "blobs"
        and (store.parent.name.startswith("models--") or any(store.parent.glob("models--*")))
        for store in path.parents
    )


class BucketFolder(Folder):
    """Copies each file to a temporary folder when it is first asked for."""

    def __init__(self, root: epath.Path) -> None:
        super().__init__(str(root))
        self._root = root
        self._copies = tempfile.TemporaryDirectory(prefix="flaxmodels-")

    def whole(self) -> Path:
        for name in list_files(self._root):
            self._find(name)
        return Path(self._copies.name)

    def _fetch(self, name: str) -> Path | None:
        copy = Path(self._copies.name, name)
        if not copy.exists():
            if not (self._root / name).exists():
                return None
            copy_file(self._root / name, epath.Path(copy))
        return copy


class HubFolder(Folder):
    """Downloads each file when it is first asked for, all from one commit."""

    def __init__(self, repo_id: str, revision: str | None = None, **options: Any) -> None:
        super().__init__(repo_id)
        self._revision, self._options = revision, options
        self._paths: dict[str, Path | None] = {}
        names = CONFIG, "tokenizer.json", ADAPTER_CONFIG
        first = next(filter(None, map(self._download, names)), None)
        if first is None:
            raise UserError(f"{repo_id} is no folder here, and the hub has no {CONFIG} for it.")
        self._revision = first.parent.name

    def _fetch(self, name: str) -> Path | None:
        import huggingface_hub as hub

        cache_dir = self._options.get("cache_dir")
        cached = hub.try_to_load_from_cache(self.label, name, cache_dir, self._revision)
        if cached is not None or self._options.get("local_files_only") or hub.is_offline_mode():
            return Path(cached) if isinstance(cached, str) else None
        if name not in self._paths:
            self._paths[name] = self._download(name)
        return self._paths[name]

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.label, name, revision=self._revision, **self._options))
        except (
            errors.HfHubHTTPError,
            errors.EntryNotFoundError,
            errors.HFValidationError,
        ) as error:
            # Mirrors answer a bare 404, which the client wraps as a failed connection.
            refusal = error if hasattr(error, "response") else error.__cause__
            status = getattr(getattr(refusal, "response", None), "status_code", None)
            if status == 404 and not isinstance(error, errors.RevisionNotFoundError):
                return None
            reason = " ".join(str(refusal if status else error).split())
            if not status and name != CONFIG:
                reason += " To use the cached files alone, set HF_HUB_OFFLINE=1."
            raise UserError(
                f"{self.label} is no folder here, and the hub does not give its {name}: {reason}"
            ) from error


def open_folder(source: str | os.PathLike[str], **hub_options: Any) -> Folder:
    """Opens a folder, a run's model, or a hub id where no such folder exists.

    `hub_options` are huggingface_hub's `revision`, `token`, `cache_dir` and `local_files_only`.
    """
    root = as_path(source)
    if not root.exists():
        if isinstance(source, str) and is_hub_id(source):
            return HubFolder(source, **hub_options)
        raise UserError(f"{source} is neither a folder nor a hub id such as owner/name.")
    if hub_options.get("revision"):
        raise UserError(f"A revision is for hub ids, but {source} is a folder.")
    if not root.is_dir():
        raise UserError(f"{source} is a file. Give the folder that holds {CONFIG}.")

    def at(path: epath.Path) -> Folder:
        return BucketFolder(path) if in_bucket(path) else LocalFolder(Path(path), Path(root))

    model, params = root, root / ORBAX_PARAMS
    if (root / RUN_FILE).exists() and not (root / CONFIG).exists():  # Other tools use the name too.
        check_version(str(source), at(root).read_json(RUN_FILE).get("version"), RUN_VERSION)
        model, params = _run_model(root)
    folder = at(model)
    if (params / "_METADATA").exists():
        folder.orbax_params = at(params)
    return folder


def is_hub_id(source: str) -> bool:
    """Whether `open_folder` would ask the hub for it."""
    return bool(_HUB_ID.fullmatch(source)) and not as_path(source).exists()


def _run_model(run: epath.Path) -> tuple[epath.Path, epath.Path]:
    """Where a run has its config and any Orbax weights: the export, or else the latest step."""
    export, checkpoints = run / "export", run / "checkpoints"
    if (export / CONFIG).exists() or (export / ADAPTER_CONFIG).exists():
        return export, export / ORBAX_PARAMS
    names = [path.name for path in checkpoints.iterdir()] if checkpoints.exists() else []
    if in_bucket(run):  # On disk, a step gets its name when it is whole; here, this file.
        names = [name for name in names if (checkpoints / name / "commit_success.txt").exists()]
    step = max(filter(str.isdecimal, names), key=int, default=None)
    if step is None:
        raise UserError(f"The run in {run} has neither an export nor a checkpoint yet.")
    if (checkpoints / step / "adapter").exists():
        raise UserError(
            f"{run} trains an adapter, and has no export yet. stop_at={step} makes one."
        )
    logging.getLogger(__name__).warning(f"{run} has no export yet, so step {step} is loaded.")
    return run / "model", checkpoints / step / ORBAX_PARAMS


def check_version(label: str, found: object, supported: int) -> None:
    """Refuses one of our own formats if a later release wrote it."""
    if not isinstance(found, int):
        raise UserError(f"{label} is damaged: its format version is {found!r}.")
    if found > supported:
        raise UserError(
            f"{label} has format version {found}, and this release reads up to {supported}. "
            "Upgrade flaxmodels."
        )


def list_files(root: epath.Path) -> list[str]:
    """The names of all files and links below `root`."""
    names = []
    for path in root.iterdir() if root.exists() else ():
        if path.is_dir() and not Path(path).is_symlink():
            names += [f"{path.name}/{name}" for name in list_files(path)]
        else:
            names.append(path.name)
    return sorted(names)


def as_path(location: str | os.PathLike[str]) -> epath.Path:
    """A local path with `~` expanded, or a bucket's."""
    if not os.fspath(location):
        raise UserError("The name of the folder is empty.")
    path = epath.Path(location).expanduser()
    if "://" in os.fspath(location) and not in_bucket(path):
        raise UserError(f"{location} is a URL. Give a folder, a gs:// path or a hub id.")
    return path


def in_bucket(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """Streams a file between any two file systems, which `epath`'s own copy does not."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        while block := reader.read(16 << 20):
            writer.write(block)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()
