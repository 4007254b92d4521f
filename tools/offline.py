"""Installs or rebuilds pyharness from an unpacked bundle. It needs the standard library and no network.

install.sh and rebuild.sh run it. Neither does anything until every file has matched SHA256SUMS.
"""

import argparse
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_files() -> None:
    if not (TOP / "SHA256SUMS").is_file():
        raise SystemExit("SHA256SUMS is missing. Unpack the bundle again.")
    lines = (TOP / "SHA256SUMS").read_text(encoding="utf-8").splitlines()
    listed = {name: digest for digest, _, name in (line.partition("  ") for line in lines if line)}
    faults = []
    for name, digest in listed.items():
        if not (TOP / name).is_file():
            faults.append(f"{name} is missing")
        elif sha256(TOP / name) != digest:
            faults.append(f"{name} has been altered")
    # A file added to one of these could be built in or run.
    for folder in ("requirements", "source", "tools", "wheels"):
        names = [str(path.relative_to(TOP)) for path in (TOP / folder).rglob("*") if not path.is_dir()]
        faults += [f"{name} is not part of the bundle" for name in names if name not in listed]
    if faults:
        raise SystemExit("\n".join([*faults, "Nothing was done. Unpack a trusted copy of the bundle."]))


def check_platform() -> None:
    bundle = json.loads((TOP / "bundle.json").read_text())
    # Not platform.machine(), which names the kernel's even under a 32-bit Python.
    machine = sysconfig.get_config_var("MULTIARCH") or platform.machine()
    libc, version = platform.libc_ver()
    minor = int(version.split(".")[1]) if libc == "glibc" else 0
    if sys.platform != "linux" or not machine.startswith(bundle["machine"]) or minor < bundle["glibc"]:
        raise SystemExit(
            f"This bundle is for Linux on {bundle['machine']} with glibc 2.{bundle['glibc']} or newer,"
            f" and this is {platform.platform()}. Make a bundle for this platform: see docs/offline.md."
        )


def _pip(python: Path, *arguments: str | Path) -> None:
    """The bundle's pip, run from its wheel and deaf to any setting that could name an index."""
    (pip,) = (TOP / "tools").glob("pip-*.whl")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    command = [python, "-I", pip / "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-cache-dir"]
    subprocess.run([*command, *arguments], env=environment, check=True)


def install(venv: Path, wheel: Path | None) -> None:
    exists = (venv / "pyvenv.cfg").is_file()
    if not exists and venv.exists() and (venv.is_file() or any(venv.iterdir())):
        raise SystemExit(f"{venv} exists and is not a virtual environment. Name a new folder.")
    ask = "import sysconfig; print(sysconfig.get_config_var('SOABI'))"
    abi = subprocess.check_output(
        [venv / "bin/python" if exists else sys.executable, "-I", "-c", ask], text=True
    )
    lists = {f"cpython-{path.stem.replace('.', '')}": path for path in (TOP / "requirements").iterdir()}
    found = "-".join(abi.strip().split("-")[:2])
    if found not in lists:
        versions = ", ".join(sorted(path.stem for path in lists.values()))
        remedy = f"{venv} has {found}. Name a new folder" if exists else f"this is {found}. Set PYTHON to one"
        raise SystemExit(f"This bundle is for CPython {versions}, and {remedy}.")
    wheel = wheel or next((TOP / "wheels").glob("pyharness-*.whl"), None)
    if wheel is None or not wheel.is_file():
        raise SystemExit(
            "No wheel of pyharness was found. Run ./rebuild.sh, then ./install.sh VENV rebuilt/*.whl"
        )
    if not exists:
        subprocess.run([sys.executable, "-I", "-m", "venv", "--without-pip", venv], check=True)
    # A pinned version that is there already may be another build of it, so it is replaced.
    python, links = venv / "bin/python", (TOP / "wheels").as_uri()
    _pip(python, "--force-reinstall", "--require-hashes", "--find-links", links, "-r", lists[found])
    _pip(python, "--force-reinstall", wheel)
    print(f"Installed {wheel.name}. Try: {venv / 'bin/pyharness'} demo")


def build_wheel(source: Path, work: Path, out: Path, *, maturin: Path, machine: str, zig: bool) -> Path:
    """Build from vendored sources. The wheel's bytes depend on them and on the compilers, not on any path."""
    names = {source: "/pyharness", work: "/build"}
    environment = os.environ | {
        "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(
            f"--remap-path-prefix={old}={new}" for old, new in names.items()
        ),
        "CARGO_TARGET_DIR": str(work),
        "SOURCE_DATE_EPOCH": "315532800",  # 1980, the earliest that a zip file can hold.
    }
    command = [maturin, "build", "--release", "--frozen", "--quiet", "--interpreter", sys.executable]
    command += ["--target", f"{machine}-unknown-linux-gnu"]
    command += ["--zig", "--compatibility", "manylinux2014"] if zig else ["--compatibility", "linux"]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*command, "--out", scratch], cwd=source, env=environment, check=True)
        (wheel,) = Path(scratch).glob("*.whl")
        out.mkdir(exist_ok=True)
        return Path(shutil.copy(wheel, out))


def rebuild(*, zig: bool) -> None:
    for program in ("cargo", "rustc", "cc", *["zig"] * zig):
        if not shutil.which(program):
            raise SystemExit(
                f"A rebuild needs {program} on PATH. The bundle holds everything but the compilers."
            )
    (maturin_wheel,) = (TOP / "tools").glob("maturin-*.whl")
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(maturin_wheel) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("/scripts/maturin")]
        maturin = Path(archive.extract(name, scratch))
        maturin.chmod(0o755)
        work, out = Path(scratch).resolve() / "target", TOP / "rebuilt"
        wheel = build_wheel(TOP / "source", work, out, maturin=maturin, machine=platform.machine(), zig=zig)
    print(f"Built {wheel}")
    if (shipped := TOP / "wheels" / wheel.name).exists():
        if sha256(wheel) != sha256(shipped):
            raise SystemExit(
                "It differs from the bundle's wheel. Use the compilers that sbom.cdx.json names."
            )
        print("It is the same as the bundle's wheel, byte for byte.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    installing = verbs.add_parser("install", prog="./install.sh")
    installing.add_argument("venv", type=Path, help="a virtual environment; it is made if it is not there")
    installing.add_argument("wheel", type=Path, nargs="?", help="a rebuilt wheel, in place of the bundle's")
    rebuilding = verbs.add_parser("rebuild", prog="./rebuild.sh")
    rebuilding.add_argument("--zig", action="store_true", help="compile as the bundle did, and compare")
    options = parser.parse_args()
    try:
        check_files()
        check_platform()
        if options.verb == "install":
            install(options.venv.resolve(), options.wheel)
        else:
            rebuild(zig=options.zig)
    except OSError as error:
        raise SystemExit(f"The {options.verb} failed: {error}") from None
    except subprocess.CalledProcessError:
        raise SystemExit(f"The {options.verb} failed, for the reason above.") from None


if __name__ == "__main__":
    main()
