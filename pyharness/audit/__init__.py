"""Readers of the record, for those who must show what happened and that nobody changed it."""

from pyharness.audit.archives import export_archive, import_archive
from pyharness.audit.datasets import export_dataset
from pyharness.audit.divergence import Divergence
from pyharness.audit.keys import keygen
from pyharness.audit.replays import replay
from pyharness.audit.report import write_report
from pyharness.audit.travel import Moment, run_at
from pyharness.audit.verification import Fault, Verification, anchor, verify

__all__ = [
    "Divergence",
    "Fault",
    "Moment",
    "Verification",
    "anchor",
    "export_archive",
    "export_dataset",
    "import_archive",
    "keygen",
    "replay",
    "run_at",
    "verify",
    "write_report",
]
