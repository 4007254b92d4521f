"""From import to the end of a run, nothing is contacted or looked up but the endpoint that was given."""

import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from pyharness import _core
from pyharness.testing import Call, ScriptedEndpoint

# In a new interpreter, so that the hook is there before the first import. It prints last of all.
PROGRAM = '''
import atexit, json, sys

contacts, lookups, programs, outcome = set(), set(), [], []

def record(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and arguments[1] is not None:
        contacts.add(tuple(arguments[1][:2]))
    elif event.startswith("socket.get") and event != "socket.gethostname":
        lookups.add(str(arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0]))
    elif event in ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"):
        programs.append(event)

sys.addaudithook(record)
atexit.register(lambda: print(json.dumps([sorted(contacts), sorted(lookups), programs, *outcome])))

import asyncio
from pyharness import Agent, Endpoint, Harness

async def lookup(order_id: str) -> str:
    """Fetch an order."""
    return "shipped"

async def main(url, kind):
    transport = None
    if kind == "httpx":
        import httpx
        transport = httpx.AsyncHTTPTransport()
    agent = Agent("support", Endpoint(url, model="scripted", transport=transport), tools=[lookup])
    async with Harness("runs.db") as harness:
        result = await harness.run(agent, "Where is order 1042?", session="call")
    outcome.append(str(result.error) if result.error else result.output)

asyncio.run(main(*sys.argv[1:]))
'''

both_transports = pytest.mark.parametrize("transport", ["own", "httpx"])


@pytest.fixture
def bystander():
    """The URL of a listener that must get no connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.fixture
def run(bystander, tmp_path):
    names = ["http_proxy", "https_proxy", "all_proxy", "openai_base_url", "otel_exporter_otlp_endpoint"]
    environment = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
    environment |= {spelling: bystander for name in names for spelling in (name, name.upper())}

    def run(url, transport):
        command = [sys.executable, "-c", PROGRAM, url, transport]
        return json.loads(subprocess.check_output(command, env=environment, cwd=tmp_path))

    return run


@both_transports
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_run_contacts_only_its_endpoint_whatever_the_proxy_variables_say(run, transport, host):
    with ScriptedEndpoint([Call("lookup", {"order_id": "1042"}), "It has shipped."]) as server:
        port = urlsplit(server.url).port
        contacts, lookups, programs, output = run(f"http://{host}:{port}/v1", transport)
    assert output == "It has shipped."
    assert ["127.0.0.1", port] in contacts
    assert all(contact in (["127.0.0.1", port], ["::1", port]) for contact in contacts)
    assert set(lookups) - {"127.0.0.1"} == {host} - {"127.0.0.1"}
    assert programs == []


@both_transports
@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(run, bystander, transport, status):
    class Redirect(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(status)
            self.send_header("Location", f"{bystander}/v1/chat/completions")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            contacts, lookups, _, error = run(f"http://127.0.0.1:{server.server_port}/v1", transport)
        finally:
            server.shutdown()
    assert "redirects are never followed" in error
    assert contacts == [["127.0.0.1", server.server_port]]
    assert set(lookups) <= {"127.0.0.1"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the symbols of an ELF file")
def test_the_extension_imports_no_function_that_connects_or_looks_up_a_name():
    """Audit hooks cannot see into native code. `nm` comes with the linker that built it."""
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", _core.__file__], text=True)
    imported = {line.split()[-1].partition("@")[0] for line in listing.splitlines()}
    assert "pthread_create" in imported
    assert not imported & {"socket", "connect", "sendto", "getaddrinfo", "gethostbyname"}
