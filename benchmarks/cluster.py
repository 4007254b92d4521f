"""A PostgreSQL server of its own on loopback, for the benchmarks and the tests. Standard library only."""

import contextlib
import itertools
import os
import pwd
import random
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .contenders import cache


def free_port():
    """One below the range that the kernel hands out, where nobody will take it while a server starts."""
    while True:
        port = random.randrange(20_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _root() -> Path:
    """Where Debian's packages are: installed, or else unpacked in a cache, which starts no service."""
    unpacked = (Path("/var/cache/pyharness") if os.getuid() == 0 else cache()) / "postgresql"
    for root in Path("/"), unpacked:
        if any(root.glob("usr/lib/postgresql/*/bin/initdb")):
            return root
    return unpack(unpacked)


def unpack(root: Path) -> Path:
    if os.getuid() == 0:
        subprocess.run(["apt-get", "update", "-qq"], check=True)
    needs = subprocess.check_output(["apt-cache", "depends", "postgresql"], text=True)
    server = re.findall(r"postgresql-\d+", needs)[0]
    plan = subprocess.check_output(["apt-get", "-s", "--no-install-recommends", "install", server], text=True)
    packages = {server, server.replace("-", "-client-"), *re.findall(r"(?m)^Inst (\S+)", plan)}
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        subprocess.run(["apt-get", "download", "-qq", *packages], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, f"{folder}/root"], check=True)
        Path(folder, "root").rename(root)
    return root


class Cluster:
    def __init__(self, folder: Path, synced: bool) -> None:
        root = _root()
        self._programs = max(root.glob("usr/lib/postgresql/*/bin/initdb")).parent
        self._folder, self._numbers = folder, itertools.count()
        self._databases: list[str] = []
        self._fsync = f"--fsync={synced}"
        self.password = secrets.token_hex(8)
        libraries = ":".join(map(str, root.glob("usr/lib/*-linux-gnu")))
        self._how: dict = {"cwd": folder, "env": {"LD_LIBRARY_PATH": libraries, "PGPASSWORD": self.password}}
        (folder / "password").write_text(self.password)
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in folder, folder / "password":
                shutil.chown(path, nobody.pw_uid)
        self.port = free_port()
        self._address = ["-h", "127.0.0.1", "-p", str(self.port)]
        options = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        self._run("initdb", *options.split()).check_returncode()

    def _run(self, program: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run([self._programs / program, *arguments], stdout=subprocess.DEVNULL, **self._how)

    def start(self) -> None:
        command = [self._programs / "postgres", "-D", "data", "-k", "", self._fsync, *self._address]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stderr=log, **self._how)
        while self._run("pg_isready", *self._address, "-U", "postgres").returncode:
            if self._process.poll() is not None:
                raise RuntimeError((self._folder / "log").read_text())
            time.sleep(0.02)

    def stop(self) -> None:
        """As in a crash: with no checkpoint, so that the next start must replay the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def database(self, *options: str) -> str:
        """The URL of a new, empty database."""
        name = f"runs{next(self._numbers)}"
        self._databases.append(name)
        self._run("createdb", *self._address, "-U", "postgres", *options, name).check_returncode()
        return f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/{name}"

    def drop_databases(self) -> None:
        while self._databases:
            self._run(
                "dropdb", *self._address, "-U", "postgres", "-f", self._databases.pop()
            ).check_returncode()


@contextlib.contextmanager
def running(*, synced: bool = True) -> Iterator[Cluster]:
    """Unless `synced`, commits outlast a crash of the server but not of the machine."""
    # Not /tmp, which may be in memory, where a sync is free.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        cluster = Cluster(Path(folder), synced)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()
