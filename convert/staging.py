"""Writes a folder so that it appears whole or not at all, and never in place of others' files.

Every folder that we write has a manifest, which gives the version of its layout and its files.
"""

import contextlib
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from etils import epath

from flaxmodels.convert.folders import (
    ADAPTER_CONFIG,
    CONFIG,
    MANIFEST,
    PARTIAL,
    SPARE,
    Folder,
    as_path,
    check_version,
    copy_file,
    folder_at,
    in_bucket,
    json_bytes,
    list_files,
)
from flaxmodels.errors import UserError

VERSION = 2

_CONFIGS = (CONFIG, ADAPTER_CONFIG)


def saved_files(folder: Folder) -> list[str]:
    """The files that the folder's manifest lists; none if we did not write the folder."""
    manifest = folder.read_json(MANIFEST, {"version": VERSION, "files": []})
    check_version(folder.label, manifest.get("version"), VERSION)
    files = manifest.get("files")
    if not isinstance(files, list) or {*map(type, files)} - {str}:
        raise folder.unreadable(MANIFEST, "its list of files is damaged")
    return files


def check_destination(destination: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Raises unless the place is free, or holds only an earlier save that may be replaced."""
    target = as_path(destination)
    if not target.exists():
        return
    if not target.is_dir():
        raise UserError(f"{destination} is a file. Give a new folder.")
    if not (target / MANIFEST).exists():  # Spares listing all below a folder such as home.
        names = (path.name for path in target.iterdir() if not path.name.startswith(PARTIAL))
        present, listed = set(names), set()
    else:
        present, listed = set(_files(target)), {*saved_files(folder_at(target)), MANIFEST}
    if foreign := sorted(present - listed):
        raise UserError(
            f"{destination} holds {foreign[0]}, which no save of ours put there. Give a new folder."
        )
    # Without its config, a save was cut off before anything could load it.
    is_whole = (present and CONFIG not in listed - present) or (target / SPARE / MANIFEST).exists()
    if is_whole and not overwrite:
        raise UserError(
            f"{destination} holds an earlier save. Give a new folder, or replace it with "
            "overwrite=True (--overwrite)."
        )


@contextlib.contextmanager
def staged_folder(
    destination: str | os.PathLike[str], files: Mapping[str, bytes], overwrite: bool = False
) -> Iterator[Path]:
    """A local folder with `files` in it, to add to. It becomes `destination` if all goes well."""
    check_destination(destination, overwrite)
    target = as_path(destination)
    if in_bucket(target):
        workplace, prefix = Path(tempfile.gettempdir()), PARTIAL
    else:
        target = epath.Path(Path(target).resolve())
        pinned = _is_pinned(Path(target))
        workplace = Path(target if pinned else target.parent)
        prefix = f"{PARTIAL}{target.name}-"
    staging = workplace / f"{prefix}{uuid.uuid4().hex}"
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {destination}: {error.strerror}. Give a folder that you may write to."
        ) from error
    try:
        for name, content in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)
        yield staging
        names = _files(epath.Path(staging))
        (staging / MANIFEST).write_bytes(json_bytes({"version": VERSION, "files": names}))
        check_destination(destination, overwrite)
        if in_bucket(target):
            _upload(target, epath.Path(staging), names)
        else:
            _flush(staging)
            if pinned:
                _fill(target, epath.Path(staging), names, _move)
            else:
                _swap(Path(target), staging, workplace / f"{prefix}{uuid.uuid4().hex}")
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if not in_bucket(target):
        for leftover in workplace.glob(glob.escape(prefix) + "?" * 32):
            shutil.rmtree(leftover, ignore_errors=True)


def _is_pinned(folder: Path) -> bool:
    """Whether the folder cannot be swapped for another, and so is filled from within."""
    if not folder.exists():
        return False
    return folder.is_mount() or folder == Path.cwd() or not os.access(folder.parent, os.W_OK)


def _flush(staging: Path) -> None:
    for path in staging.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)  # Or a power cut could leave the new name on empty files.
        finally:
            os.close(descriptor)


def _swap(target: Path, staging: Path, aside: Path) -> None:
    if target.exists():
        shutil.copymode(target, staging)  # A private folder stays private.
        target.rename(aside)
    try:
        staging.rename(target)
    except BaseException:
        if aside.exists() and not target.exists():
            aside.rename(target)
        raise


def _upload(target: epath.Path, staging: epath.Path, names: list[str]) -> None:
    """Nothing can be renamed in a bucket, so a whole spare stands in while a save is replaced."""
    spare = target / SPARE
    if _files(target) and not (spare / MANIFEST).exists():
        _clear(spare, list_files(spare))
        for name in [*names, MANIFEST]:
            copy_file(staging / name, spare / name)
    _fill(target, staging, names, copy_file)
    _clear(spare, sorted(list_files(spare), key=lambda name: name != MANIFEST))


def _fill(
    target: epath.Path,
    source: epath.Path,
    names: list[str],
    put: Callable[[epath.Path, epath.Path], object],
) -> None:
    """File by file: the config goes first and comes last, so that nothing loads between."""
    _clear(
        target, sorted(_files(target), key=lambda name: (name not in _CONFIGS, name == MANIFEST))
    )
    for name in [MANIFEST, *sorted(names, key=lambda name: name in _CONFIGS)]:
        put(source / name, target / name)


def _move(source: epath.Path, target: epath.Path) -> None:
    """The earlier save is gone by now, so this must not need room on the disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _clear(folder: epath.Path, names: list[str]) -> None:
    for name in names:
        (folder / name).unlink()


def _files(root: epath.Path) -> list[str]:
    """The files below `root`, but for those of unfinished saves."""
    return [name for name in list_files(root) if not name.startswith(PARTIAL)]
