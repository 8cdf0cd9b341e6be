"""A checkpoint's files, wherever they lie: on disk, in a bucket or on the hub."""

import logging
import os
import re
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from etils import epath

from flaxmodels.configs import ModelConfig, config_from_dict
from flaxmodels.errors import UserError
from flaxmodels.io import hub, layout
from flaxmodels.io.layout import ADAPTER_CONFIG, CONFIG, MANIFEST, ORBAX_PARAMS, RUN_FILE, SPARE
from flaxmodels.io.paths import Location, as_path, copy_file, in_bucket, list_files
from flaxmodels.io.reading import check_version, parse_json

logger = logging.getLogger(__name__)

_REQUIRED: Any = object()
_LFS_POINTER = b"version https://git-lfs"


class Folder:
    """Files by their names inside one folder. No name reaches outside it.

    Attributes:
        label: what messages call the folder.
        orbax_params: the folder of the weights, if they are in Orbax's format.
        commit: the commit that the files come from, if they come from the hub.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.orbax_params: Folder | None = None
        self.commit: str | None = None

    def whole(self) -> Path:
        """Returns a folder on this machine's disk that holds all the files."""
        raise NotImplementedError

    def _fetch(self, name: str) -> Path | None:
        """Returns the file on this machine's disk, or None if the folder has no such file."""
        raise NotImplementedError

    def has(self, name: str) -> bool:
        """Returns whether the folder holds the file `name`."""
        return self._find(name) is not None

    def path(self, name: str) -> Path:
        """Returns where the file `name` is on disk, after downloading it if need be."""
        if (path := self._find(name)) is None:
            raise UserError(
                f"{self.label} has no {name}. Give a checkpoint's folder, with all of its files."
            )
        return path

    def read_text(self, name: str) -> str:
        """Returns the text of the UTF-8 file `name`."""
        try:
            return self.path(name).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self.unreadable(name, "it is not UTF-8") from error

    def read_json(self, name: str, default: Any = _REQUIRED, kind: type = dict) -> Any:
        """Returns the JSON file `name` as a `kind`, or any `default` if the file is absent."""
        if default is not _REQUIRED and not self.has(name):
            return default
        return parse_json(self.read_text(name), f"{name} in {self.label}", kind)

    def read_config(self) -> ModelConfig:
        """Returns the model's config, from config.json."""
        data = self.read_json(CONFIG)
        try:
            return config_from_dict(data)
        except UserError as error:
            raise UserError(f"{CONFIG} in {self.label} does not load. {error}") from error

    def unreadable(self, name: str, reason: str) -> UserError:
        """Returns the error to raise because the file `name` cannot be read, for `reason`."""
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
        # Unlike `Path.is_file`, this does not raise for a name that is too long.
        return path if os.path.isfile(path) else None  # noqa: PTH113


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
    """Downloads each file when it is first asked for."""

    def __init__(self, repo_id: str, **hub_options: Any) -> None:
        super().__init__(repo_id)
        self._repository = hub.Repository(repo_id, **hub_options)
        self.commit = self._repository.commit

    def _fetch(self, name: str) -> Path | None:
        return self._repository.fetch(name)


def open_folder(source: Location | Folder, **hub_options: Any) -> Folder:
    """Opens `source`: a folder, a run's model, or a hub id where no such folder exists.

    `hub_options` are huggingface_hub's `revision`, `token`, `cache_dir` and `local_files_only`.
    """
    if isinstance(source, Folder):
        return source
    root = as_path(source)
    if not root.exists():
        if isinstance(source, str) and hub.is_hub_id(source):
            return HubFolder(source, **hub_options)
        raise UserError(f"{source} is neither a folder nor a hub id such as owner/name.")
    if hub_options.get("revision"):
        raise UserError(f"A revision is for hub ids, but {source} is a folder.")
    if not root.is_dir():
        raise UserError(f"{source} is a file. Give the folder that holds {CONFIG}.")
    model = _latest_save(root)
    params = model / ORBAX_PARAMS
    if (root / RUN_FILE).exists() and not (root / CONFIG).exists():  # Other tools use the name too.
        version = folder_at(root).read_json(RUN_FILE).get("version")
        check_version(str(source), version, layout.RUN_VERSION)
        model, params = _run_model(layout.RunLayout(root))
    folder = folder_at(model, root)
    if (params / "_METADATA").exists():
        folder.orbax_params = folder_at(params, root)
    return folder


def folder_at(path: epath.Path, boundary: epath.Path | None = None) -> Folder:
    """Opens the files at `path` as they are. Links may lead anywhere within `boundary`."""
    if in_bucket(path):
        return BucketFolder(path)
    return LocalFolder(Path(path), Path(boundary or path))


def _latest_save(folder: epath.Path) -> epath.Path:
    return folder / SPARE if in_bucket(folder) and (folder / SPARE / MANIFEST).exists() else folder


def _run_model(run: layout.RunLayout) -> tuple[epath.Path, epath.Path]:
    """Returns the folders of a run's config and Orbax weights: its export, or its latest step."""
    export = _latest_save(run.export)
    if (export / CONFIG).exists() or (export / ADAPTER_CONFIG).exists():
        return export, export / ORBAX_PARAMS
    if not (steps := layout.kept_steps(run.checkpoints)):
        raise UserError(f"The run in {run.root} has neither an export nor a checkpoint yet.")
    step = run.checkpoints / str(steps[-1])
    if (step / layout.ORBAX_ADAPTER).exists():
        raise UserError(
            f"{run.root} trains an adapter, and has no export yet. stop_at={step.name} makes one."
        )
    logger.warning(f"{run.root} has no export yet, so step {step.name} is loaded.")
    return run.model, step / ORBAX_PARAMS
