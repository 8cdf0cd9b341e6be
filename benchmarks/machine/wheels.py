"""Downloads, as wheels, what a machine without a network lacks for `make gpu`."""

import argparse
import collections
import configparser
import dataclasses
import email
import functools
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from benchmarks.machine import CHECKOUT, WHEELS

# The first builds the checkout, and the others run its tests.
_TOOLS = "setuptools>=70.1", "hypothesis", "pytest", "pytest-xdist"
# These must match the machine's drivers and plugins, so we never replace them.
_THE_MACHINES_OWN = "jax", "jaxlib", "torch"
_OLDEST_GLIBC, _NEWEST_GLIBC = 17, 31
_LISTED = re.compile(r"([A-Za-z0-9][\w.-]*)(?:(?:===?|\s+)(\d[\w.!+]*)(?:\s.*)?|\s+@.*)?")


class PackingError(Exception):
    """The machine's needs cannot be met."""


@dataclasses.dataclass(frozen=True)
class Machine:
    """A Linux machine. `packages` has each one's version, or None if that is not known."""

    packages: Mapping[str, str | None]
    python: str
    architecture: str

    def has(self, name: str, versions: SpecifierSet) -> bool:
        if name not in self.packages:
            return False
        return (own := self.packages[name]) is None or versions.contains(own, prereleases=True)

    def needs(self, requirement: Requirement, extra: str) -> bool:
        """Returns whether a line of a package's requirements holds here, for one of its extras."""
        release = self.python.split(".")
        facts = {
            "python_version": ".".join(release[:2]),
            "python_full_version": ".".join([*release, "0"][:3]),
            "platform_machine": self.architecture,
            "platform_system": "Linux",
            "sys_platform": "linux",
            "os_name": "posix",
            "extra": extra,
        }
        return requirement.marker.evaluate(facts) if requirement.marker else not extra


def read_packages(listing: str) -> dict[str, str | None]:
    """Returns the packages in the output of `pip freeze` or `pip list`."""
    matches = (_LISTED.fullmatch(line.strip()) for line in listing.splitlines())
    return {canonicalize_name(found[1]): found[2] for found in matches if found}


def requirements(machine: Machine) -> list[str]:
    """Returns what `make gpu` imports. The peers count only on a machine that has PyTorch."""
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    peers = setup["options.extras_require"]["verify"] if "torch" in machine.packages else ""
    return [*f"{setup['options']['install_requires']}\n{peers}".split(), *_TOOLS]


def resolve(wanted: Iterable[str], machine: Machine, fetch: Callable[[str], Path]) -> list[Path]:
    """Returns the wheels that the machine lacks. `fetch` gives the newest for a requirement."""
    fetch = functools.cache(fetch)  # An extra may require other extras of its own package.
    versions = collections.defaultdict[str, SpecifierSet](SpecifierSet)
    extras = collections.defaultdict[str, set[str]](set)
    wheels: dict[str, Path] = {}
    followed: set[tuple[Path, str]] = set()
    queue = collections.deque(map(Requirement, wanted))
    while queue:
        requirement = queue.popleft()
        name = canonicalize_name(requirement.name)
        versions[name] &= requirement.specifier
        extras[name] |= requirement.extras
        if machine.has(name, versions[name]):
            if not requirement.extras:
                continue
            # A list of packages does not say what their extras need, but their wheels do.
            own = machine.packages[name]
            wheel, parts = fetch(f"{name}=={own}" if own else name), extras[name]
        elif name in _THE_MACHINES_OWN:
            raise PackingError(
                f"The machine needs its own {name}{versions[name]}, built for its accelerator, "
                f"and has {machine.packages.get(name, 'none')}."
            )
        else:
            if name not in wheels or _version(wheels[name]) not in versions[name]:
                wheels[name] = fetch(f"{name}{versions[name]}")
            wheel, parts = wheels[name], {"", *extras[name]}
        for extra in sorted(x for x in parts if (wheel, x) not in followed):
            followed.add((wheel, extra))
            queue += [each for each in _requires(wheel) if machine.needs(each, extra)]
    return sorted(wheels.values())


def _version(wheel: Path) -> str:
    return str(parse_wheel_filename(wheel.name)[1])


def _requires(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (x for x in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", x))
        lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    return list(map(Requirement, lines))


def _download(requirement: str, machine: Machine, scratch: str) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    # pip matches a platform's tag exactly, so each one that the machine can run is named.
    tags = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, _OLDEST_GLIBC - 1, -1)]
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += [f"--platform={tag}_{machine.architecture}" for tag in (*tags, "manylinux2014")]
    command += [f"--python-version={machine.python}", f"--dest={folder}", requirement]
    ran = subprocess.run(command, capture_output=True, text=True)
    if ran.returncode:
        errors = re.findall(r"(?m)^ERROR.*", ran.stderr) or [ran.stderr.strip()]
        raise PackingError(f"pip could not download {requirement}. {errors[-1]}")
    return next(folder.iterdir())


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make wheels", description=__doc__)
    add, usual = parser.add_argument, Path(__file__).with_name("usual-packages.txt")
    add("--packages", type=Path, default=usual, help="the machine's `pip freeze` or `pip list`")
    add("--python-version", default="3.12")
    add("--architecture", default="x86_64", help="as `uname -m` prints it there")
    add("--out", type=Path, default=WHEELS, help="its earlier wheels are replaced")
    options = parser.parse_args(arguments)
    try:
        packages = read_packages(options.packages.read_text(errors="replace"))
        machine = Machine(packages, options.python_version, options.architecture)
        with tempfile.TemporaryDirectory() as scratch:
            wheels = resolve(
                requirements(machine), machine, lambda each: _download(each, machine, scratch)
            )
            options.out.mkdir(parents=True, exist_ok=True)
            for earlier in options.out.glob("*.whl"):
                earlier.unlink()
            sizes = {x.name: Path(shutil.copy(x, options.out)).stat().st_size for x in wheels}
    except (OSError, PackingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    for name in sorted(sizes, key=sizes.__getitem__):
        print(f"{sizes[name] / 2**20:6.1f} MiB  {name}")
    print(f"{sum(sizes.values()) / 2**20:6.1f} MiB  in {len(sizes)} wheels, in {options.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
