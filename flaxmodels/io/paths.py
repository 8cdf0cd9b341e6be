"""Paths that may be local or in a bucket."""

import os
import shutil
from pathlib import Path

from etils import epath

from flaxmodels.errors import UserError

Location = str | os.PathLike[str]

_BUCKET_SCHEMES = ("gs", "s3", "az", "hf")  # The schemes that epath knows.


def as_path(location: Location) -> epath.Path:
    """Returns `location` as a bucket's path, or as a local path with `~` expanded."""
    if not os.fspath(location):
        raise UserError("The name of the folder is empty.")
    scheme, is_url, _ = os.fspath(location).partition("://")
    if is_url and scheme not in _BUCKET_SCHEMES:
        raise UserError(f"{location} is a URL. Give a folder, a gs:// path or a hub id.")
    return epath.Path(location).expanduser()


def in_bucket(path: epath.Path) -> bool:
    """Returns whether `path` is in a bucket, and not on disk."""
    return "://" in os.fspath(path)


def absolute(location: Location) -> epath.Path:
    """Returns `location` as a path that does not depend on the working directory."""
    path = as_path(location)
    return path if in_bucket(path) else path.resolve()


def list_files(root: epath.Path) -> list[str]:
    """Returns the sorted, relative names of all files and links below `root`."""
    names = []
    for path in root.iterdir() if root.exists() else ():
        if path.is_dir() and not Path(path).is_symlink():
            names += [f"{path.name}/{name}" for name in list_files(path)]
        else:
            names.append(path.name)
    return sorted(names)


def make_folder(folder: epath.Path) -> bool:
    """Makes `folder` and its parents if need be, and returns whether it is new."""
    try:
        if not (is_new := not folder.exists()) and not folder.is_dir():
            raise UserError(f"{folder} is a file. Give a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {folder}: {error.strerror or error}.") from error
    return is_new


def copy_file(source: epath.Path, target: epath.Path) -> None:
    """Streams `source` to `target` across file systems, which epath's own copy does not."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 16 << 20)
