"""What install.sh refuses, on a bundle in miniature. .ci/offline installs and rebuilds a real one."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools.offline import sha256

TOOLS = Path(__file__).parent.parent / "tools"
THIS_PYTHON = "{}.{}".format(*sys.version_info)

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="bundles are for Linux with glibc")


@pytest.fixture
def top(tmp_path):
    return tmp_path / "a bundle"


def make_bundle(top, python=THIS_PYTHON, **facts):
    shutil.copytree(TOOLS / "top", top)
    files = {
        "bundle.json": json.dumps({"machine": platform.machine(), "glibc": 17} | facts),
        f"requirements/{python}.txt": "",
        "tools/offline.py": (TOOLS / "offline.py").read_text(),
        "tools/python.sh": (TOOLS / "python.sh").read_text(),
        "wheels/h11.whl": "wheel",
    }
    for name, text in files.items():
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).write_text(text)
    (top / "SHA256SUMS").write_text("".join(f"{sha256(top / name)}  {name}\n" for name in files))


def refusal(top, python=sys.executable, venv="venv"):
    command = [top / "install.sh", venv]
    environment = os.environ | {"PYTHON": python}
    done = subprocess.run(command, cwd=top.parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert not (top.parent / "venv").exists()
    return done.stderr


def test_altered_missing_and_added_files_are_all_named(top):
    make_bundle(top)
    (top / "wheels/h11.whl").write_text("wheeL")
    (top / "wheels/extra.whl").write_text("")
    (top / "bundle.json").unlink()
    assert refusal(top).splitlines()[:3] == [
        "bundle.json is missing",
        "wheels/h11.whl has been altered",
        "wheels/extra.whl is not part of the bundle",
    ]


@pytest.mark.parametrize(("facts", "named"), [({"machine": "s390x"}, "s390x"), ({"glibc": 99}, "glibc 2.99")])
def test_a_wrong_platform_gets_a_plain_message(top, facts, named):
    make_bundle(top, **facts)
    assert named in refusal(top)


def test_a_python_that_the_bundle_has_no_wheels_for_gets_a_plain_message(top):
    make_bundle(top, python="3.99")
    assert "is for CPython 3.99, and this is cpython-3" in refusal(top)


def test_a_python_that_is_not_there_gets_a_plain_message(top):
    make_bundle(top)
    assert "needs Python 3.11 or newer, and no-such-python is not there" in refusal(top, "no-such-python")


def test_a_folder_that_holds_something_else_is_left_alone(top):
    make_bundle(top)
    assert "is not a virtual environment" in refusal(top, venv=top / "wheels")
    assert [path.name for path in (top / "wheels").iterdir()] == ["h11.whl"]


def test_a_bundle_without_our_wheel_points_to_the_rebuild(top):
    make_bundle(top)
    assert "./rebuild.sh" in refusal(top)
