"""Turns what a user gives as `key=` into a signer."""

import os
from pathlib import Path
from typing import Protocol, TypeAlias

from pyharness._core import Signer
from pyharness.errors import UsageError


class ExternalSigner(Protocol):
    """An Ed25519 key that is kept elsewhere, such as in an HSM."""

    @property
    def public_key(self) -> str:
        """The public key, in PEM."""

    def sign(self, message: bytes, /) -> bytes:
        """The 64 bytes of the signature. It is called off the event loop, and must not use the store."""


Key: TypeAlias = str | os.PathLike[str] | ExternalSigner


def signer_for(key: Key) -> Signer:
    if not isinstance(key, str | os.PathLike):
        if not isinstance(getattr(key, "public_key", None), str) or not hasattr(key, "sign"):
            raise UsageError("key= takes the path of a PEM file, or an object with public_key and sign()")
        return Signer.external(tidy_pem(key.public_key), key.sign)
    pem = read_pem(key)
    try:
        return Signer.from_pem(pem)
    except UsageError as error:
        raise UsageError(f"{os.fspath(key)} is {error}") from None


def read_pem(path: str | os.PathLike[str]) -> str:
    if "-----BEGIN" in os.fspath(path):
        raise UsageError("give the path of the key's file, not the key itself")
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            return tidy_pem(file.read(1 << 16))
    except OSError as error:
        raise UsageError(f"cannot read the key {os.fspath(path)}: {error.strerror}") from None


def tidy_pem(text: str) -> str:
    """Without the blank lines and indents that editors add and a strict parser refuses."""
    return "".join(f"{line.strip()}\n" for line in text.splitlines() if line.strip())
