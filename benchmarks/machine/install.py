"""Installs the wheels and then the checkout into a folder, with no network.

Run it as `python -m benchmarks.machine.install WHEELS FOLDER`, with FOLDER first on PYTHONPATH.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.machine import CHECKOUT

_SOURCES = "flaxmodels", "configs", "convert", "train"
_BUILD_FILES = "pyproject.toml", "setup.cfg", "README.md"


def install(wheels: Path, site: Path) -> None:
    # `make wheels` can read this list back.
    _pip("list", "--format=freeze")
    offline = "install", "--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={site}"
    if packed := sorted(wheels.glob("*.whl")):
        _pip(*offline, *packed)
    # Built in place, the package would take in whatever an earlier build has left behind.
    with tempfile.TemporaryDirectory() as copy:
        for name in _SOURCES:
            shutil.copytree(CHECKOUT / name, Path(copy, name))
        for name in _BUILD_FILES:
            shutil.copy(CHECKOUT / name, copy)
        _pip(*offline, "--no-build-isolation", copy)


def _pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
    if status := subprocess.run([*command, *arguments]).returncode:
        sys.exit(status)


if __name__ == "__main__":
    install(*map(Path, sys.argv[1:]))
