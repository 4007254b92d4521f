"""Imports point down the layers that docs/architecture.md lists."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
TABLE = re.search(r"(?s)\| Parts \|.*?\n\n", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))[0]
ROWS = re.findall(r"(?m)^\| (`.*?) \|", TABLE)
DEPTH = {part: depth for depth, row in enumerate(ROWS) for part in re.findall(r"`(\w+)`", row)}
SOURCES = {
    path: path.relative_to(ROOT / "pyharness").with_suffix("").parts
    for path in ROOT.glob("pyharness/**/*.py")
}


def imported(path):
    """The part behind each import in a file, those in functions too. One for type hints alone is none."""
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, part, *_ in (f"{prefix}{each.name}.".split(".") for each in node.names):
                if package == "pyharness":
                    yield part if part in DEPTH else "__init__"


def test_the_table_has_every_part():
    assert {parts[0] for parts in SOURCES.values()} | {"_core"} == set(DEPTH)


def test_imports_point_down():
    upward = {
        ("/".join(parts), target)
        for path, parts in SOURCES.items()
        for target in imported(path)
        if target != parts[0] and DEPTH[target] <= DEPTH[parts[0]]
    }
    assert upward == {("journal/__init__", "integrations")}  # open_store, for a postgresql:// URL


def test_only_the_bindings_know_of_python():
    source = ROOT / "rust_core/src"
    users = {
        path.relative_to(source).parts[0] for path in source.rglob("*.rs") if b"pyo3" in path.read_bytes()
    }
    assert users == {"py"}
