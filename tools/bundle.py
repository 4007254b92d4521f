"""Write dist/pyharness-VERSION-offline-PLATFORM.tar.gz: all that an install or a rebuild needs offline.

The wheel is built from the bundle's own copy of the sources, so that copy is known to be complete.
"""

import argparse
import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

from . import sbom
from .offline import build_wheel, sha256
from .wheels import ROOT, VENDOR, Target, download, drift, pinned, pyproject, wheels_in

_TOP = [
    "CHANGELOG.md",
    "README.md",
    "SECURITY.md",
    "benchmarks",
    "docs",
    "examples",
    "scripts",
    "tools/offline.py",
    "tools/python.sh",
]
_SOURCE = ["Cargo.lock", "Cargo.toml", "README.md", "pyharness", "pyproject.toml", "rust_core", "tests"]
# What an extra needs that is pure Python but was published with no wheel.
_TO_BUILD = {"pipecat": ["docopt==0.6.2"]}
_USE_VENDORED_CRATES = """\
[source.crates-io]
replace-with = "bundled"

[source.bundled]
directory = "crates"
"""


def parse() -> argparse.Namespace:
    extras = list(pyproject()["project"].get("optional-dependencies", {}))
    parser = argparse.ArgumentParser("make bundle ARGS=", description=__doc__)
    add = parser.add_argument
    add("--extra", action="extend", nargs="+", default=[], choices=extras, help="add these extras' wheels")
    add("--platform", default="linux-x86_64", choices=["linux-x86_64", "linux-aarch64"])
    add("--python", nargs="+", default=["3.11", "3.12", "3.13"], help="the versions to bring wheels for")
    add("--no-wheel", action="store_true", help="leave pyharness's own wheel for ./rebuild.sh to build")
    options = parser.parse_args()
    if not all(re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", python) for python in options.python):
        parser.error("--python takes versions from 3.11 on, such as 3.12")
    return options


def copy(names: list[str], into: Path) -> None:
    built = shutil.ignore_patterns("__pycache__", "*.so", ".*")
    for name in names:
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, into / name, ignore=built)
        else:
            shutil.copy2(ROOT / name, into / name)


def add_sources(source: Path) -> None:
    copy(_SOURCE, source)
    subprocess.run(["cargo", "vendor", "--locked", "--quiet", "crates"], cwd=source, check=True)
    (source / ".cargo").mkdir()
    (source / ".cargo/config.toml").write_text(_USE_VENDORED_CRATES)


def add_dependencies(top: Path, requirements: list[str], targets: list[Target]) -> None:
    vendored = wheels_in(VENDOR)
    (top / "requirements").mkdir()
    for target in targets:
        wheels = download(requirements, target, top / "wheels", like=vendored)
        (top / f"requirements/{target.python}.txt").write_text(pinned(wheels))
    for wheel in vendored:
        if (twin := top / "wheels" / wheel.path.name).exists() and sha256(twin) != sha256(wheel.path):
            raise SystemExit(f"The index serves a {twin.name} that differs from the one in vendor/.")
    pins = pyproject()["dependency-groups"]["bundle"]
    download([pin for pin in pins if Requirement(pin).name in ("pip", "maturin")], targets[0], top / "tools")


def add_wheel(top: Path, machine: str) -> None:
    triple = f"{machine}-unknown-linux-gnu"
    library = subprocess.check_output(["rustc", "--print=target-libdir", "--target", triple], text=True)
    if not Path(library.strip()).is_dir():
        raise SystemExit(
            f"Rust cannot build for {machine}. Run `rustup target add {triple}`, or add --no-wheel."
        )
    programs = Path(sys.executable).parent
    os.environ["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"  # maturin finds zig through Python.
    work, maturin = top.parent / "build", programs / "maturin"
    wheel = build_wheel(top / "source", work, top / "wheels", maturin=maturin, machine=machine, zig=True)
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if os.fsencode(top.parent) in archive.read(name):
                raise SystemExit(f"{name} in the wheel holds the path that it was built in.")


def glibc_needed(top: Path) -> int:
    """The minor version that the neediest wheel asks for, and at least what Rust itself does."""
    tags = [re.findall(r"manylinux_2_(\d+)", path.name) for path in top.glob("*/*.whl")]
    return max([17, *(min(map(int, minors)) for minors in tags if minors)])


def pack(top: Path, archive: Path) -> None:
    """With no trace of who packed it or when, so that the same files give the same bytes."""

    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        mode = 0o755 if entry.mode & 0o100 else 0o644
        return entry.replace(mtime=315532800, mode=mode, uid=0, gid=0, uname="", gname="", deep=False)

    files = sorted(path.relative_to(top) for path in top.rglob("*") if path.is_file())
    sums = "".join(f"{sha256(top / path)}  {path}\n" for path in files)
    (top / "SHA256SUMS").write_text(sums, encoding="utf-8")
    archive.parent.mkdir(exist_ok=True)
    with gzip.GzipFile(archive, "wb", 6, mtime=0) as file, tarfile.open(fileobj=file, mode="w") as tar:
        tar.add(top, top.name, filter=anonymous)
    Path(f"{archive}.sha256").write_text(f"{sha256(archive)}  {archive.name}\n")


def main() -> None:
    options, project = parse(), pyproject()["project"]
    if faults := drift(project["dependencies"]):
        raise SystemExit("\n".join([*faults, "Run `make vendor`, and review what changed."]))
    release = tomllib.loads((ROOT / "Cargo.toml").read_text(encoding="utf-8"))["package"]["version"]
    machine = options.platform.removeprefix("linux-")
    requirements = project["dependencies"]
    for extra in options.extra:
        requirements += project["optional-dependencies"][extra]

    # The same folder each time, so that cargo can reuse its work.
    top = ROOT / f"target/bundle/pyharness-{release}-offline-{options.platform}"
    if top.exists():
        shutil.rmtree(top)
    shutil.copytree(ROOT / "tools/top", top)
    copy(_TOP, top)
    add_sources(top / "source")
    if unbuilt := [pin for extra in options.extra for pin in _TO_BUILD.get(extra, [])]:
        pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--wheel-dir", top / "wheels", *unbuilt], check=True)
    add_dependencies(top, requirements, [Target(python, machine) for python in options.python])
    if not options.no_wheel:
        add_wheel(top, machine)
    facts = {"version": release, "machine": machine, "glibc": glibc_needed(top), "extras": options.extra}
    (top / "bundle.json").write_text(json.dumps(facts, indent=1) + "\n")
    direct = [Requirement(requirement).name for requirement in requirements]
    (top / "sbom.cdx.json").write_text(sbom.describe(top, release=release, machine=machine, direct=direct))
    archive = ROOT / f"dist/{top.name}.tar.gz"
    pack(top, archive)
    print(f"Wrote {archive.relative_to(ROOT)} and its .sha256")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        raise SystemExit("No bundle was written, for the reason above.") from None
