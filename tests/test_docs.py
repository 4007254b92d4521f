"""Runs every Python block of the README and the docs. A page's blocks share their names."""

import ast
import asyncio
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

from pyharness.testing import Call

ROOT = Path(__file__).parent.parent
# A page that needs an extra or a service says so, and tests/services runs it.
NEEDS_SERVICES = "<!-- run by make test-services -->"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def run_page(page, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    with asyncio.Runner() as runner:
        for number, block in enumerate(blocks(page), 1):
            code = compile(block, f"{page.name}, block {number}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            outcome = eval(code, vars(module))
            if inspect.iscoroutine(outcome):
                runner.run(outcome)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if blocks(page) and NEEDS_SERVICES not in page.read_text()],
    ids=lambda p: p.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, monkeypatch)


def test_the_readmes_agent_answers(server, tmp_path, monkeypatch, capsys):
    page = tmp_path / "README.md"
    page.write_text(
        PAGES[0].read_text().replace("http://127.0.0.1:8080/v1", server.url).replace("qwen3", "scripted")
    )
    server.add(Call("lookup_order", {"order_id": "1042"}), "It has shipped.")
    monkeypatch.chdir(tmp_path)
    run_page(page, monkeypatch)
    assert (capsys.readouterr().out, server.requests[1]["messages"][-1]["content"]) == (
        "It has shipped.\n",
        "shipped",
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
