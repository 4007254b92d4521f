"""Runs one workload for one contender, in that contender's Python, and prints its samples as JSON.

    python -m benchmarks.worker WORKLOAD CONTENDER [SECONDS]

runs it against a mock of its own, which suits a profiler.
"""

import asyncio
import contextlib
import importlib
import json
import pkgutil
import resource
import sys
import tempfile
from pathlib import Path

from . import mock
from .contenders import cache
from .measure import Bench
from .workloads import BY_NAME


def main(name: str, contender: str, seconds: str = "2", url: str = "", model: str = "mock") -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 16384), most))
    workload = BY_NAME[name]
    module = importlib.import_module(f"benchmarks.contenders.{contender}")
    measure = pkgutil.resolve_name(f"benchmarks.{workload.measure}")
    with (
        contextlib.nullcontext(url) if url else mock.running() as url,
        # Not the system's temporary folder, which may be in memory, where a sync is free.
        tempfile.TemporaryDirectory(dir=cache()) as folder,
    ):
        bench = Bench(module, url, model, Path(folder), float(seconds))
        print(json.dumps(asyncio.run(measure(bench, **workload.options))))


if __name__ == "__main__":
    main(*sys.argv[1:])
