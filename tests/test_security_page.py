"""SECURITY.md keeps up with the dependencies and the layout."""

import re
import tomllib

from tools.wheels import ROOT, VENDOR, pyproject, wheels_in

NAMED = set(re.findall(r"`([^`\n]+)`", (ROOT / "SECURITY.md").read_text(encoding="utf-8")))


def test_it_names_every_package_extra_and_crate():
    crates = tomllib.loads((ROOT / "Cargo.lock").read_text())["package"]
    names = {crate["name"] for crate in crates if "checksum" in crate}
    names |= {wheel.name for wheel in wheels_in(VENDOR)} | set(
        pyproject()["project"]["optional-dependencies"]
    )
    assert names - NAMED == set()


def test_its_reading_order_covers_every_folder_and_names_no_other():
    sources = [*ROOT.glob("pyharness/*/*.py"), *ROOT.glob("rust_core/src/*/*.rs")]
    assert {f"{path.parent.relative_to(ROOT)}/" for path in sources} - NAMED == set()
    paths = [name for name in NAMED if name.startswith(("pyharness/", "rust_core/", "tests/"))]
    assert [path for path in paths if not (ROOT / path).exists()] == []
