"""Describes a bundle in CycloneDX: every wheel and crate in it, with its hash and its licence.

A component is "required" if it is installed or linked in, and "excluded" if it only serves to install or
build, or is for another platform.
"""

import json
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cyclonedx.schema import SchemaVersion
from cyclonedx.spdx import is_expression
from cyclonedx.validation.json import JsonStrictValidator
from packaging.utils import canonicalize_name

from .offline import sha256
from .wheels import Wheel, wheels_in

Json = dict[str, Any]


def _component(kind: str, name: str, release: str, licence: str, *, required: bool = True) -> Json:
    purl = f"pkg:{kind}/{name}@{release.replace('+', '%2B')}"
    return {
        "type": "library",
        "bom-ref": purl,
        "purl": purl,
        "name": name,
        "version": release,
        "scope": "required" if required else "excluded",
        "licenses": [{"expression": licence} if is_expression(licence) else {"license": {"name": licence}}],
    }


def _licence(wheel: Wheel) -> str:
    """What the wheel declares. Old ones may hold a licence's whole text where its name belongs."""
    declared = (wheel.metadata["License-Expression"] or wheel.metadata["License"] or "").strip()
    classifiers = [each for each in wheel.metadata.get_all("Classifier", []) if each.startswith("License ::")]
    if declared and "\n" not in declared:
        return declared
    names = ", ".join(each.rpartition(" :: ")[2] for each in classifiers)
    return names or declared.partition("\n")[0] or "Not declared in its metadata"


def _packages(wheels: list[Wheel], *, required: bool) -> list[Json]:
    """One component for each release, which may have a wheel for each Python."""
    releases: dict[str, Json] = {}
    for wheel in wheels:
        component = _component("pypi", wheel.name, wheel.version, _licence(wheel), required=required)
        files = releases.setdefault(component["purl"], component).setdefault("externalReferences", [])
        hashes = [{"alg": "SHA-256", "content": sha256(wheel.path)}]
        files.append({"type": "distribution", "url": "/".join(wheel.path.parts[-2:]), "hashes": hashes})
    return list(releases.values())


def _output(source: Path, *command: str) -> str:
    return subprocess.check_output(command, cwd=source, text=True).strip()


def _crates(source: Path, machine: str) -> tuple[list[Json], dict[str, list[str]]]:
    """The components, and what each depends on. Our own crate's dependencies are under ""."""
    options = ("--frozen", "--features=python")
    metadata = json.loads(_output(source, "cargo", "metadata", "--format-version=1", *options))
    target = f"--target={machine}-unknown-linux-gnu"
    tree = _output(source, "cargo", "tree", "--edges=normal,no-proc-macro", "--prefix=none", target, *options)
    linked = set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))
    locked = tomllib.loads((source / "Cargo.lock").read_text())["package"]
    checksums = {(crate["name"], crate["version"]): crate.get("checksum") for crate in locked}
    components = {}
    for crate in metadata["packages"]:
        key = crate["name"], crate["version"]
        if checksum := checksums[key]:
            licence = crate["license"].replace("/", " OR ")  # Cargo's old spelling.
            component = _component("cargo", *key, licence, required=key in linked)
            components[crate["id"]] = component | {"hashes": [{"alg": "SHA-256", "content": checksum}]}
    refs = {id: component["purl"] for id, component in components.items()}
    nodes = metadata["resolve"]["nodes"]
    graph = {refs.get(node["id"], ""): [refs[id] for id in node["dependencies"]] for node in nodes}
    return list(components.values()), graph


def _needs(names: Iterable[str], packages: list[Json]) -> list[str]:
    wanted = set(map(canonicalize_name, names))
    return [package["purl"] for package in packages if package["name"] in wanted]


def describe(top: Path, *, release: str, machine: str, direct: list[str]) -> str:
    """The SBOM of the bundle in `top`, checked against the official schema."""
    source = top / "source"
    wheels = [wheel for wheel in wheels_in(top / "wheels") if wheel.name != "pyharness"]
    packages = _packages(wheels, required=True)
    crates, graph = _crates(source, machine)
    compilers = {
        "rustc": _output(source, "rustc", "--version").split()[1],
        "zig": _output(source, sys.executable, "-m", "ziglang", "version"),
        "maturin": version("maturin"),
    }
    header = (source / "crates/libsqlite3-sys/sqlite3/sqlite3.h").read_text(encoding="utf-8")
    (sqlite,) = re.findall(r'^#define SQLITE_VERSION +"(.*)"', header, re.MULTILINE)
    built_in = [
        _component("generic", "sqlite", sqlite, "blessing"),
        _component("generic", "rust-std", compilers["rustc"], "MIT OR Apache-2.0"),
    ]
    graph["pyharness"] = _needs(direct, packages) + graph.pop("") + [each["purl"] for each in built_in]
    for wheel in wheels:
        (package,) = [
            each for each in packages if (each["name"], each["version"]) == (wheel.name, wheel.version)
        ]
        always = [need.name for need in wheel.requires if "extra" not in str(need.marker)]
        graph[package["purl"]] = _needs(always, packages)
    tools = [{"type": "application", "name": name, "version": number} for name, number in compilers.items()]
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            # No purl: on PyPI the name is another project's.
            "component": {"type": "library", "bom-ref": "pyharness", "name": "pyharness", "version": release},
            "tools": {"components": tools},
        },
        "components": packages + crates + built_in + _packages(wheels_in(top / "tools"), required=False),
        "dependencies": [{"ref": ref, "dependsOn": sorted(graph[ref])} for ref in sorted(graph)],
    }
    text = json.dumps(document, indent=1) + "\n"
    if fault := JsonStrictValidator(SchemaVersion.V1_6).validate_str(text):
        raise SystemExit(f"The SBOM is not valid CycloneDX: {fault}")
    return text
