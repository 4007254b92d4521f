"""Chooses, downloads and pins dependency wheels. Run as a module, it refreshes vendor/."""

import email
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .offline import sha256

ROOT = Path(__file__).parent.parent
VENDOR = ROOT / "vendor"
NEWEST_GLIBC = 28  # No wheel may need more than glibc 2.28.

# pip reads markers for the Python that it runs on, whatever it is told to download for. This relies on the
# insides of the pinned pip, so `download` checks the outcome.
_PIP_WITH_MARKERS = """
import runpy
from pip._vendor.packaging import markers
environment = markers.default_environment() | {!r}
markers.default_environment = environment.copy
runpy.run_module("pip", run_name="__main__")
"""


@dataclass(frozen=True)
class Target:
    python: str
    machine: str

    def markers(self) -> dict[str, str]:
        return {
            "implementation_name": "cpython",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "linux",
        }

    def wants(self, requirement: Requirement, extra: str = "") -> bool:
        return requirement.marker is None or requirement.marker.evaluate(self.markers() | {"extra": extra})

    def pip_options(self) -> list[str]:
        tags = [f"manylinux_2_{minor}" for minor in range(NEWEST_GLIBC, 4, -1)] + ["manylinux2014"]
        platforms = [f"--platform={tag}_{self.machine}" for tag in tags]
        return [f"--python-version={self.python}", "--implementation=cp", "--only-binary=:all:", *platforms]


VENDORED = Target("3.11", "x86_64")


@dataclass(frozen=True)
class Wheel:
    path: Path
    name: str
    version: str
    metadata: Message

    @classmethod
    def read(cls, path: Path) -> "Wheel":
        with zipfile.ZipFile(path) as archive:
            (name,) = [
                n for n in archive.namelist() if n.partition("/")[2] == "METADATA" and ".dist-info/" in n
            ]
            metadata = email.message_from_string(archive.read(name).decode())
        return cls(path, canonicalize_name(metadata["Name"]), metadata["Version"], metadata)

    @property
    def requires(self) -> list[Requirement]:
        return [Requirement(line) for line in self.metadata.get_all("Requires-Dist", [])]


def wheels_in(folder: Path) -> list[Wheel]:
    return [Wheel.read(path) for path in sorted(folder.glob("*.whl"))]


def pyproject() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def closure(requirements: list[str], wheels: list[Wheel], target: Target) -> tuple[list[Wheel], list[str]]:
    """The wheels that these requirements need on the target, and the requirements that none of them meets."""
    by_name = {wheel.name: wheel for wheel in wheels}
    waiting = [requirement for requirement in map(Requirement, requirements) if target.wants(requirement)]
    visited, unmet = set(), []
    while waiting:
        requirement = waiting.pop()
        wheel = by_name.get(canonicalize_name(requirement.name))
        if wheel is None or not requirement.specifier.contains(wheel.version, prereleases=True):
            requirement.marker = None
            unmet.append(str(requirement))
            continue
        for extra in ["", *requirement.extras]:
            if (wheel.name, extra) not in visited:
                visited.add((wheel.name, extra))
                waiting += [each for each in wheel.requires if target.wants(each, extra)]
    return [wheel for wheel in wheels if (wheel.name, "") in visited], unmet


def download(requirements: list[str], target: Target, into: Path, like: Iterable[Wheel] = ()) -> list[Wheel]:
    """Put all that the requirements need in a folder, keeping to the versions of the wheels in `like`."""
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        pins = Path(scratch, "constraints.txt")
        pins.write_text("".join(f"{wheel.name}=={wheel.version}\n" for wheel in like))
        pip = [sys.executable, "-c", _PIP_WITH_MARKERS.format(target.markers())]
        options = ["--quiet", "--dest", scratch, "--constraint", str(pins), *target.pip_options()]
        options += ["--find-links", str(into)]  # For what had to be built.
        subprocess.run([*pip, "download", *options, *requirements], check=True)
        needed, unmet = closure(requirements, wheels_in(Path(scratch)), target)
        if unmet:
            raise SystemExit(f"pip did not download {', '.join(unmet)} for {target}")
        return [Wheel.read(Path(shutil.copy(wheel.path, into))) for wheel in needed]


def pinned(wheels: list[Wheel]) -> str:
    return "".join(f"{wheel.name}=={wheel.version} --hash=sha256:{sha256(wheel.path)}\n" for wheel in wheels)


def drift(requirements: list[str], folder: Path = VENDOR) -> list[str]:
    """Every way in which a vendor folder differs from what the requirements need."""
    wheels = wheels_in(folder)
    needed, unmet = closure(requirements, wheels, VENDORED)
    faults = [f"no wheel meets {requirement}" for requirement in unmet]
    faults += [f"nothing needs {wheel.path.name}" for wheel in wheels if wheel not in needed]
    lines = set((folder / "requirements.txt").read_text().splitlines()) ^ set(pinned(wheels).splitlines())
    names = sorted({line.partition("==")[0] for line in lines})
    return faults + [f"requirements.txt and the wheels disagree on {name}" for name in names]


def refresh() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fresh = download(pyproject()["project"]["dependencies"], VENDORED, Path(scratch))
        for stale in VENDOR.glob("*.whl"):
            stale.unlink()
        wheels = [Wheel.read(Path(shutil.copy(wheel.path, VENDOR))) for wheel in fresh]
    (VENDOR / "requirements.txt").write_text(pinned(wheels))
    print(f"vendor/ holds {len(wheels)} wheels")


if __name__ == "__main__":
    refresh()
