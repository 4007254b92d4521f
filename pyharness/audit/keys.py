"""Makes signing keys, and reads the public keys that an auditor trusts."""

import os
from collections.abc import Iterable
from pathlib import Path

from pyharness._core import Trust, generate_key
from pyharness.audit.files import StrPath, create, refuse_existing
from pyharness.errors import UsageError
from pyharness.journal.keys import read_pem


def keygen(path: StrPath) -> Path:
    """Write a new Ed25519 key to `path` and its public key beside it, and return the path of that."""
    private, public = generate_key()
    public_path = Path(f"{os.fspath(path)}.pub")
    refuse_existing(public_path)
    for target, pem in (path, private), (public_path, public):
        with create(target) as file:
            file.write(pem.encode())
    public_path.chmod(0o644)
    return public_path


def trusting(paths: Iterable[StrPath]) -> Trust:
    trust = Trust()
    for path in paths:
        pem = read_pem(path)
        try:
            trust.add(pem)
        except UsageError as error:
            raise UsageError(f"{os.fspath(path)} is {error}") from None
    return trust
