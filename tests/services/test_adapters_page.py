"""The examples of docs/adapters.md."""

from tests.services.offline import offline  # noqa: F401
from tests.test_docs import ROOT, run_page


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(ROOT / "docs/adapters.md", monkeypatch)
