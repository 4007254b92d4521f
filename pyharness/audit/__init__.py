"""Readers of the record, for those who must show what happened and that nobody changed it."""

from pyharness.audit.archives import export_archive, import_archive
from pyharness.audit.keys import keygen
from pyharness.audit.verification import Fault, Verification, anchor, verify

__all__ = ["Fault", "Verification", "anchor", "export_archive", "import_archive", "keygen", "verify"]
