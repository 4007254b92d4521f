"""Starts and steers the processes of desk_worker.py."""

import asyncio
import sys
from pathlib import Path

from pyharness.audit import keygen


async def until(condition):
    while not (value := await each if asyncio.iscoroutine(each := condition()) else each):
        await asyncio.sleep(0.01)
    return value


class Workers:
    def __init__(self, url, folder):
        self.url, self.folder, self.processes = url, folder, []
        self.keys = [keygen(folder / "audit.pem")]

    async def start(self, *arguments):
        command = [
            sys.executable,
            Path(__file__).with_name("desk_worker.py"),
            self.url,
            self.folder,
            *arguments,
        ]
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        self.processes.append(await asyncio.create_subprocess_exec(*command, **pipes))
        return self.processes[-1]

    def hold(self, point):
        """Makes a worker stop at a point, until what this returns is called."""
        path = self.folder / f"hold-{point}"
        path.touch()
        return path.unlink

    async def reached(self, point):
        await until((self.folder / f"reached-{point}").exists)

    def ledger(self):
        return (self.folder / "ledger").read_text().split()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for process in self.processes:
            if process.returncode is None:
                process.kill()
            process.stdin.close()
            await process.wait()
