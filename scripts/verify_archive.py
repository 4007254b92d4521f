"""Verify a pyharness archive with only Python and openssl: verify_archive.py ARCHIVE KEY.pub [KEY.pub ...]

It follows docs/format.md and shares no code with pyharness. It reads no anchors, so it cannot see that
a whole run was deleted or rolled back.
"""

import base64
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

FIELDS = [["seq", "time_us", "type", "kind", "path", "elapsed_us", "digest"], "link", "salt", "payload"]
STATUSES = "idle initializing running waiting_input paused retrying completed failed terminated"
EVENT = re.compile(rb'\[(\[\d+,\d+,(?:"[^"]*",){3}\d+,"[^"]{43}"\]),"(.{8})"(?:,"(.{22})",(.+))?\]')


def text(raw):
    return base64.b64encode(raw).decode().rstrip("=")


def need(condition, problem):
    if not condition:
        raise ValueError(problem)


def is_signed(key, message, signature):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "message").write_text(message)
        Path(folder, "signature").write_bytes(signature)
        command = ["openssl", "pkeyutl", "-verify", "-pubin", "-inkey", key, "-rawin", "-in", "message"]
        return (
            subprocess.run([*command, "-sigfile", "signature"], cwd=folder, capture_output=True).returncode
            == 0
        )


def follow_pending(pending, type_, path, payload):
    if type_ == "asked" or (type_ == "started" and payload.startswith(b'{"effect":"write"')):
        pending[path] = type_
    elif type_ in ("completed", "terminated"):
        for asked in [path for path in pending if pending[path] == "asked"]:
            del pending[asked]
    elif type_ in ("entered", "finished", "decided") or (
        type_ == "failed" and not payload.startswith(b'{"error":{"kind":"unknown"')
    ):
        pending.pop(path, None)


def check_run(row, lines, keys):
    head = hashlib.sha256(f"pyharness-run/1 {row['run']}".encode()).digest()
    found = {"run": row["run"], "alias": None, "session": None, "position": None, "erased": False}
    count, sealed, bare, held, pending = 0, 0, 0, {}, {}
    for line in lines:
        if event := EVENT.fullmatch(line):
            header, link, salt, payload = event.groups()
            seq, time_us, type_, kind, path, _, digest = json.loads(header)
            head = hashlib.sha256(head + header).digest()
            need(seq == count and text(head)[:8] == link.decode(), f"event {count} breaks the chain")
            need(
                not payload or text(hashlib.sha256(salt + payload).digest()) == digest,
                f"event {seq} was edited",
            )
            count, bare, note = count + 1, bare + (payload is None), type_ if kind == "run" else None
            found |= {"events": count, "head": text(head), "updated_us": time_us, "erased": note == "erased"}
            if seq == 0:
                opening = json.loads(payload or b"{}")
                found |= {"name": path, "created_us": time_us}
                found |= {"alias": opening.get("run_id"), "session": opening.get("session")}
            if note in STATUSES.split():
                found["status"] = note
            if note == "joined" and payload:
                found["position"] = json.loads(payload)["position"]
            if type_ in ("failed", "fell_back", "decided"):
                held.pop(path, None)
            elif type_ == "started" and payload and (once := json.loads(payload).get("once")):
                held[path] = once
            if payload:
                follow_pending(pending, type_, path, payload)
        elif line.startswith(b'{"business_key":'):
            key = json.loads(line)
            need(not found["erased"], "it was erased, and holds a business key")
            held = {
                path: once
                for path, once in held.items()
                if (path, once) != (key["step"].split("@")[0], key["business_key"])
            }
        else:
            seal = json.loads(line)
            need(seal["seal"] == [sealed, count], f"the seal before event {count} is out of place")
            need(seal["key"] in keys, f"event {sealed} is sealed by a key that was not supplied")
            message = f"pyharness-seal/1 {row['run']} {sealed} {count} {text(head)}"
            signature = base64.b64decode(seal["signature"] + "==", validate=True)
            signed = text(signature) == seal["signature"] and is_signed(keys[seal["key"]], message, signature)
            need(signed, f"the seal of event {sealed} is false")
            sealed = count
    need(sealed == count, f"no seal covers event {sealed}")
    need(bare == (count - 1 if found["erased"] and payload else 0), "the payloads disagree with the erasures")
    need(found | {"pending": bool(pending)} == row and not held, "its row disagrees with its events")


def check(archive, key_files):
    # The last 32 bytes of an Ed25519 public key in PEM are the key itself.
    keys = {text(base64.b64decode(key.read_bytes().split(b"-----")[2])[-32:]): key for key in key_files}
    content = archive.read_bytes().removeprefix(b"\xef\xbb\xbf")
    first, *lines, last = filter(None, map(bytes.strip, content.split(b"\n")))
    need(json.loads(first) == {"format": "pyharness-archive", "version": 1, "event": FIELDS}, "not format 1")
    need(json.loads(last) == {"end": True, "lines": len(lines)}, "lines were added or removed")
    starts = [index for index, line in enumerate(lines) if index == 0 or line.startswith(b'{"run":')]
    previous = ""
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        row = json.loads(lines[start])
        try:
            need(row["run"] > previous, "it is out of order")
            check_run(row, lines[start + 1 : end], keys)
        except ValueError as problem:
            raise ValueError(f"run {row['run']!a}: {problem}") from None
        previous = row["run"]
    return len(starts)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        print(f"OK: {check(Path(sys.argv[1]), [Path(key).resolve() for key in sys.argv[2:]])} runs")
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as problem:
        sys.exit(f"FAILED: {problem}")
