"""Starts real servers, on loopback, from the folder that `make test-live` fills."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

HERE = Path(__file__).parent
START_SECONDS = 120


@pytest.fixture(scope="session")
def live():
    if "PYHARNESS_LIVE" not in os.environ:
        pytest.fail("run these tests with `make test-live`, which installs the servers")
    folder = Path(os.environ["PYHARNESS_LIVE"]).resolve()
    if not (folder / "smol360M.gguf").exists():
        pytest.skip("the model could not be downloaded")
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, folder, env=None):
    log, url = folder / "server.log", f"http://127.0.0.1:{port}/v1"
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group, since Ollama runs its model in a child
        process.wait()


def is_ready(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/models", trust_env=False).is_success


def llama_cpp(live, folder, *options):
    port = free_port()
    fixed = f"--host 127.0.0.1 --port {port} --jinja -c 1024 -np 1 -t 1 --alias smol --offline --no-webui"
    command = [live / "llama/bin/llama-server", "-m", live / "smol360M.gguf", *fixed.split(), *options]
    return serving(command, port, folder)


@contextlib.contextmanager
def ollama(live, folder):
    port, program = free_port(), live / "ollama/bin/ollama"
    env = os.environ | {
        "HOME": str(folder),
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",  # or it calls home at start
        "OLLAMA_CONTEXT_LENGTH": "1024",
    }
    shutil.copy(HERE / "Modelfile", folder)
    (folder / "smol360M.gguf").symlink_to(live / "smol360M.gguf")
    with serving([program, "serve"], port, folder, env) as url:
        subprocess.run([program, "create", "smol", "-f", folder / "Modelfile"], env=env, check=True)
        yield url
    shutil.rmtree(folder / "models")


@pytest.fixture(scope="session", params=["llama.cpp", "ollama"])
def url(request, live, tmp_path_factory):
    """Each server in turn, with the model "smol" and a window of 1,024 tokens."""
    folder, template = tmp_path_factory.mktemp("server"), ("--chat-template-file", HERE / "tools.jinja")
    with ollama(live, folder) if request.param == "ollama" else llama_cpp(live, folder, *template) as url:
        yield url


@pytest.fixture
def url_without_tools(live, tmp_path):
    """llama.cpp with the model's own template, which has no place for tools."""
    with llama_cpp(live, tmp_path) as url:
        yield url
