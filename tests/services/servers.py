"""Fetches real servers into a cache outside the checkout, and runs them on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyharness", "services")


def from_debian(package, program):
    """A program on the PATH, or else unpacked from its package, which takes no root and starts no service."""
    path = os.pathsep.join([os.environ["PATH"], f"{CACHE}/{package}/usr/bin", f"{CACHE}/{package}/usr/sbin"])
    if not shutil.which(program, path=path):
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            if subprocess.run(["apt-get", "download", package], cwd=folder).returncode:
                subprocess.run(["apt-get", "update"], check=True)
                subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
            subprocess.run(
                ["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), f"{folder}/root"], check=True
            )
            Path(folder, "root").rename(CACHE / package)
    return shutil.which(program, path=path)


def from_pypi(package, version):
    """A package's program, in an environment of its own so that its pins meet none of the extras'."""
    folder = CACHE / f"{package}-{version}"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        install = [folder / "bin/pip", "install", "--quiet", f"{package}=={version}"]
        subprocess.run(install, check=True)
        (folder / "ready").touch()
    return folder / "bin" / package


def eventually(ask, seconds=120):
    """The first answer that is true. Servers have no other way to say that they are ready."""
    deadline = time.monotonic() + seconds
    while not (answer := ask()):
        assert time.monotonic() < deadline, f"nothing within {seconds} s"
        time.sleep(0.05)
    return answer


@contextlib.contextmanager
def running(command, port, folder, **env):
    """Gives the process once it listens. It is killed afterwards, with its children."""

    def listening():
        assert process.poll() is None, f"{command[0]} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    options = {"cwd": folder, "env": os.environ | env, "start_new_session": True}
    with subprocess.Popen([*map(str, command)], **options) as process:
        try:
            eventually(listening)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
