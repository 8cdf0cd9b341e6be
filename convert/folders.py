"""A checkpoint's files, wherever they lie: on disk, in a bucket or on the hub."""

import codecs
import errno
import json
import logging
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import pydantic_core
from etils import epath

from flaxmodels.configs import ModelConfig, config_from_dict
from flaxmodels.errors import UserError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ORBAX_PARAMS = "params"
MANIFEST = "flaxmodels.json"
# What is not yet part of a folder has a name that begins so.
PARTIAL = ".flaxmodels-partial-"
# In a bucket, a whole new save waits here while it replaces an earlier one.
SPARE = f"{PARTIAL}spare"
RUN_FILE = "run.json"
RUN_VERSION = 2
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_REQUIRED: Any = object()
_BUCKET_SCHEMES = ("gs", "s3", "az", "hf")  # Those that epath knows.
_LFS_POINTER = b"version https://git-lfs"


class Folder:
    """Files by their names inside one folder. No name reaches outside it.

    Attributes:
        label: what messages call the folder.
        orbax_params: the folder of the weights, if they are in Orbax's format.
        commit: the one that the files come from, if they come from the hub.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.orbax_params: Folder | None = None
        self.commit: str | None = None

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
            raise UserError(
                f"{self.label} has no {name}. Give a checkpoint's folder, with all of its files."
            )
        return path

    def read_text(self, name: str) -> str:
        try:
            return self.path(name).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.unreadable(name, "it is not UTF-8") from error

    def read_json(self, name: str, default: Any = _REQUIRED, kind: type = dict) -> Any:
        if default is not _REQUIRED and not self.has(name):
            return default
        return parse_json(self.read_text(name), f"{name} in {self.label}", kind)

    def read_config(self) -> ModelConfig:
        data = self.read_json(CONFIG)
        try:
            return config_from_dict(data)
        except UserError as error:
            raise UserError(f"{CONFIG} in {self.label} does not load. {error}") from error

    def unreadable(self, name: str, reason: str) -> UserError:
        """The error for a file that is damaged, or of another kind."""
        remedy = "Download or copy it again."
        with self.path(name).open("rb") as file:
            start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            reason, remedy = "it is a Git LFS pointer", "Run `git lfs pull`."
        reason = reason if start else "it is empty"
        return UserError(f"Cannot read {name} in {self.label}: {reason}. {remedy}")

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
        path = Path(os.path.realpath(self._root / name))  # `resolve` raises for a loop of links.
        if not path.is_relative_to(self._boundary) and not _is_hub_blob(path):
            raise self._outside(f"{name} -> {path}")
        return path if os.path.isfile(path) else None  # noqa: PTH113 (Or for too long a name.)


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
            raise UserError(
                f"{repo_id} is no folder here, and the hub has no {CONFIG} for it. Check the name."
            )
        self._revision = self.commit = first.parent.name

    def _fetch(self, name: str) -> Path | None:
        import huggingface_hub as hub

        cache_dir = self._options.get("cache_dir")
        cached = hub.try_to_load_from_cache(self.label, name, cache_dir, self._revision)
        if cached is not None or self._is_offline():
            return Path(cached) if isinstance(cached, str) else None
        if name not in self._paths:
            self._paths[name] = self._download(name)
        return self._paths[name]

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.label, name, revision=self._revision, **self._options))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP client, whose errors it passes on, varies by release.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
                raise  # The cache's folder is at fault, and not the hub.
            # Mirrors answer a bare 404, which the client wraps as a failed connection.
            refusal = error if hasattr(error, "response") else error.__cause__
            status = getattr(getattr(refusal, "response", None), "status_code", None)
            if status == 404 and not isinstance(error, errors.RevisionNotFoundError):
                return None
            raise UserError(
                f"{self.label} is no folder here, and the hub does not give its {name}: "
                + self._explained(error, status)
            ) from error

    def _explained(self, error: Exception, status: int | None) -> str:
        import huggingface_hub as hub

        log_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, hub.errors.GatedRepoError):
            return f"the model is gated. Accept its terms on its page, and {log_in}."
        if isinstance(error, hub.errors.RevisionNotFoundError):
            return f"it has no revision {self._revision}. Give a branch, a tag or a commit."
        if isinstance(error, hub.errors.HFValidationError):
            return "no model there can have that name. Check it."
        if status in (401, 403):
            return f"it answers {status}. Check the name. For a private or gated model, {log_in}."
        if self._is_offline():
            return "it is not in the cache. Unset HF_HUB_OFFLINE and local_files_only to fetch it."
        reason = f"it answers {status}" if status else str(error.__cause__ or error)
        return (
            f"{' '.join(reason.split()).rstrip('.')}. Check the connection and try again, or set "
            "HF_HUB_OFFLINE=1 to use the cached files alone."
        )

    def _is_offline(self) -> bool:
        import huggingface_hub as hub

        return bool(self._options.get("local_files_only")) or hub.is_offline_mode()


def open_folder(source: str | os.PathLike[str] | Folder, **hub_options: Any) -> Folder:
    """Opens a folder, a run's model, or a hub id where no such folder exists.

    `hub_options` are huggingface_hub's `revision`, `token`, `cache_dir` and `local_files_only`.
    """
    if isinstance(source, Folder):
        return source
    root = as_path(source)
    if not root.exists():
        if isinstance(source, str) and is_hub_id(source):
            return HubFolder(source, **hub_options)
        raise UserError(f"{source} is neither a folder nor a hub id such as owner/name.")
    if hub_options.get("revision"):
        raise UserError(f"A revision is for hub ids, but {source} is a folder.")
    if not root.is_dir():
        raise UserError(f"{source} is a file. Give the folder that holds {CONFIG}.")
    model = _latest_save(root)
    params = model / ORBAX_PARAMS
    if (root / RUN_FILE).exists() and not (root / CONFIG).exists():  # Other tools use the name too.
        check_version(str(source), folder_at(root).read_json(RUN_FILE).get("version"), RUN_VERSION)
        model, params = _run_model(root)
    folder = folder_at(model, root)
    if (params / "_METADATA").exists():
        folder.orbax_params = folder_at(params, root)
    return folder


def folder_at(path: epath.Path, boundary: epath.Path | None = None) -> Folder:
    """The files at `path`, whatever they are. Links may lead anywhere within `boundary`."""
    if in_bucket(path):
        return BucketFolder(path)
    return LocalFolder(Path(path), Path(boundary or path))


def hub_options_in(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in HUB_OPTIONS if key in options}


def _latest_save(folder: epath.Path) -> epath.Path:
    return folder / SPARE if in_bucket(folder) and (folder / SPARE / MANIFEST).exists() else folder


def is_hub_id(source: str) -> bool:
    """Whether `open_folder` would ask the hub for it."""
    return bool(_HUB_ID.fullmatch(source)) and not as_path(source).exists()


def _run_model(run: epath.Path) -> tuple[epath.Path, epath.Path]:
    """Where a run has its config and any Orbax weights: the export, or else the latest step."""
    export, checkpoints = _latest_save(run / "export"), run / "checkpoints"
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
        raise UserError(f"{label} is damaged: its format version is {found!r:.40}. Copy it again.")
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
    scheme, is_url, _ = os.fspath(location).partition("://")
    if is_url and scheme not in _BUCKET_SCHEMES:
        raise UserError(f"{location} is a URL. Give a folder, a gs:// path or a hub id.")
    return epath.Path(location).expanduser()


def in_bucket(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """Streams a file between any two file systems, which `epath`'s own copy does not."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        while block := reader.read(16 << 20):
            writer.write(block)


def parse_json(content: str | bytes, label: str, kind: type = dict) -> Any:
    """Unlike `json`, this parser refuses what no later step can take, such as endless nesting."""
    remedy = "Mend it, or download or copy it again."
    if isinstance(content, bytes):
        content = content.removeprefix(codecs.BOM_UTF8)
    try:
        value = pydantic_core.from_json(content)
    except ValueError as error:
        raise UserError(f"{label} is not valid JSON: {error}. {remedy}") from error
    if not isinstance(value, kind):
        raise UserError(f"{label} must hold a JSON {kind.__name__}. {remedy}")
    return value


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()
