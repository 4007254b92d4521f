"""The record's commands, run as docs/audit.md gives them."""

import asyncio
import os
import pty
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from records import completed, sql

from pyharness.journal import open_store

ROOT = Path(__file__).parent.parent
BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/audit.md").read_text(encoding="utf-8"), re.DOTALL)
AUTHORITY = """
[tsa]
default_tsa = test
[test]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
"""


def shell(script, **options):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stderr": subprocess.STDOUT, "env": os.environ | {"PATH": path, "no_proxy": "*"}, **options}
    done = subprocess.run(["sh", "-ec", script], stdout=subprocess.PIPE, text=True, **options)
    return done.returncode, done.stdout


def block(containing):
    return next(text for text in BLOCKS if containing in text)


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    async def make():
        store = open_store("runs.db", key="audit.pem")
        run = await completed(store, session="call-7", writes=1)
        await store.close()
        return run

    monkeypatch.chdir(tmp_path)
    assert shell("pyharness keygen audit.pem")[0] == 0
    Path("scripts").symlink_to(ROOT / "scripts")
    return asyncio.run(make())


@pytest.fixture
def authority():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            Path("query").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
            shell("openssl ts -reply -config tsa.cnf -queryfile query -out reply")
            self.send_response(200 if self.headers["Content-Type"] == "application/timestamp-query" else 415)
            self.end_headers()
            self.wfile.write(Path("reply").read_bytes())

    Path("tsa.cnf").write_text(AUTHORITY)
    certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
    status, said = shell(f"""
        echo 01 > serial
        {certificate} -subj /CN=root -keyout ca.key -out tsa-ca.pem
        {certificate} -subj /CN=tsa -keyout tsa.key -out tsa.pem -CA tsa-ca.pem -CAkey ca.key \
            -addext extendedKeyUsage=critical,timeStamping -addext basicConstraints=CA:FALSE
    """)
    assert status == 0, said
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_record_is_anchored_archived_and_erased():
    status, said = shell(
        block("--previous") + block("export") + block("erase") + block("--previous").splitlines()[-1]
    )
    assert status == 0, said
    for expected in "Anchored 1 ", "Exported 1 ", "Imported 1 ", "Erased 1 ", "Erased 0 ", "(1 erased)":
        assert expected in said


def test_an_anchor_is_time_stamped(authority):
    recipe = block("ts -query")
    status, said = shell(f"{block('--previous').splitlines()[0]}\nTSA_URL={authority}\n{recipe}")
    assert (status, "Verification: OK" in said) == (0, True), said
    status, said = shell(f"echo >> monday.anchor\n{recipe.splitlines()[-1]}")
    assert (status, "Verification: FAILED" in said) == (1, True), said


def test_a_forger_cannot_write_the_verdict(run):
    sql("runs.db", "UPDATE runs SET id = ?", "x\n\x1b[2JOK: all is well")
    status, said = shell("pyharness verify runs.db --key audit.pem.pub")
    assert (status, "\x1b" in said) == (1, False)
    assert [line[:7] for line in said.splitlines()] == ["FAILED:"] * len(said.splitlines())


@pytest.mark.parametrize(
    ("command", "status", "reason"),
    [
        ("verify missing.db", 2, "no such file"),
        ("verify audit.pem.pub", 1, "not a pyharness store"),
        ("verify runs.db --key audit.pem", 2, "public key"),
        ("erase runs.db --session call-7", 2, "is signed"),
        ("erase runs.db --session call-8", 1, "Nothing was erased"),
        ("erase runs.db --older-than 30", 2, "90d"),
    ],
)
def test_a_mistake_gets_a_reason_and_a_status(command, status, reason):
    ended, said = shell(f"pyharness {command}")
    assert (ended, reason in said, "Traceback" in said) == (status, True, False), said


def test_progress_is_shown_on_a_terminal():
    screen, terminal = pty.openpty()
    assert shell("pyharness export runs.db runs.jsonl", stderr=terminal)[0] == 0
    os.close(terminal)
    assert b"6 events" in os.read(screen, 1000)
    os.close(screen)
