"""vendor/ holds exactly what pyproject.toml needs, and any drift is noticed."""

import shutil

import pytest

from tools.wheels import VENDOR, Target, closure, drift, pyproject, wheels_in

DEPENDENCIES = pyproject()["project"]["dependencies"]


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VENDOR, tmp_path / "vendor")


def test_the_vendored_wheels_are_those_that_pyproject_needs():
    assert drift(DEPENDENCIES) == [], "run `make vendor`"


def test_an_install_stays_within_twelve_distributions():
    assert len(wheels_in(VENDOR)) + 1 <= 12


def test_a_new_dependency_or_a_raised_bound_is_drift():
    assert drift([*DEPENDENCIES, "rich"]) == ["no wheel meets rich"]
    assert drift([*DEPENDENCIES, "httpx>=99"]) == ["no wheel meets httpx>=99"]


def test_a_dropped_dependency_is_drift():
    assert any(fault.startswith("nothing needs h11-") for fault in drift(["pydantic"]))


def test_a_missing_indirect_dependency_is_drift(copy):
    next(copy.glob("h11-*")).unlink()
    assert drift(DEPENDENCIES, copy)[0].startswith("no wheel meets h11")


def test_an_altered_wheel_is_drift(copy):
    with next(copy.glob("idna-*")).open("ab") as file:
        file.write(b"\0")
    assert drift(DEPENDENCIES, copy) == ["requirements.txt and the wheels disagree on idna"]


def test_markers_are_read_for_the_target_and_not_for_this_python():
    needs = ["only-new; python_version >= '3.13'", "only-arm; platform_machine == 'aarch64'"]
    assert closure(needs, [], Target("3.13", "x86_64")) == ([], ["only-new"])
    assert closure(needs, [], Target("3.11", "aarch64")) == ([], ["only-arm"])
