"""The terminal copilot of examples/, driven through its input and output."""

import subprocess
import sys

from pyharness.testing import Call, Stall
from tests.test_docs import ROOT
from tests.voice import transcript


def test_a_line_typed_during_a_reply_interrupts_it(server):
    server.add(["Once upon\n", Stall()], ["Saving.", Call("save_note", {"text": "milk"})], "Saved.")
    command = [sys.executable, ROOT / "examples/copilot.py", server.url, "scripted"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            print("A story", file=process.stdin, flush=True)
            assert [process.stdout.readline() for _ in range(2)][1] == "Once upon\n"
            shown = process.communicate("No, note milk\n")[0]
        finally:
            process.kill()
    assert shown.startswith("(interrupted)\nSaving. [save_note]") and shown.endswith(" Saved.\n")
    assert transcript(server.requests[1])[1:] == ["assistant: Once upon\n", "user: No, note milk"]
    assert (server.disconnects, process.returncode) == (1, 0)
