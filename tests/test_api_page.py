"""docs/api.md has every public name, option, default, error and verb."""

import ast
import inspect
import json
import re
from pathlib import Path

import pytest

import pyharness
from pyharness import Agent, Breaker, Budget, Endpoint, Graph, Harness, Pipeline, Restart, audit, errors
from pyharness.cli import main
from pyharness.kernel.tool import Options

PACKAGE = Path(pyharness.__file__).parent
PAGE = (Path(__file__).parent.parent / "docs/api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", PAGE))
SERVER_OPTIONS = {"--base-url", "--model", "--ca", "--client-cert"}


def code_in(text):
    return " ".join(re.findall(r"`([^`\n]+)`", text))


def words_in(text):
    return set(re.findall(r"\w+", code_in(text)))


def exported(path):
    """Read from the source, since an integration cannot be imported without its extra."""
    found = re.search(r"(?ms)^__all__ = (\[.*?\])", path.read_text(encoding="utf-8"))
    return set(ast.literal_eval(found[1])) if found else set()


def spelt(parameter):
    default = "" if parameter.default is parameter.empty else parameter.default
    if isinstance(parameter.default, str):
        default = json.dumps(default)
    return f"{parameter.name}={getattr(default, '__name__', default)}"


def test_it_has_every_name_of_the_package():
    assert set(pyharness.__all__) - words_in(PAGE) == set()


@pytest.mark.parametrize("module", ["audit", "integrations", "journal", "observe", "testing", "voice"])
def test_it_has_every_name_of_a_module(module):
    paths = [*PACKAGE.glob(f"{module}.py"), *(PACKAGE / module).rglob("*.py")]
    names = set().union(*map(exported, paths))
    assert names and names - words_in(SECTIONS[f"pyharness.{module}"]) == set()


METHODS = [function for name, function in vars(Harness).items() if name[0] != "_" and callable(function)]
CALLABLES = {
    "Harness": [Harness, Harness._start, *METHODS],
    "Agent": [Agent],
    "Endpoint": [Endpoint],
    "Graph": [Graph, Graph.add],
    "Pipeline": [Pipeline, Pipeline.add],
    "Limits and policies": [Budget, Restart, Breaker],
    "pyharness.audit": [each for each in vars(audit).values() if inspect.isfunction(each)],
}


@pytest.mark.parametrize("section", CALLABLES)
def test_it_has_every_option_with_its_default(section):
    parameters = [each for call in CALLABLES[section] for each in inspect.signature(call).parameters.values()]
    options = [spelt(each) for each in parameters if each.kind is each.KEYWORD_ONLY]
    text = code_in(SECTIONS[section])
    assert (
        options and [each for each in options if not re.search(rf"\b{re.escape(each)}(?![\w.])", text)] == []
    )


def test_it_has_every_method_of_the_harness_and_option_of_a_tool():
    assert {method.__name__ for method in METHODS} - words_in(SECTIONS["Harness"]) == set()
    assert set(re.findall(r"`(\w+)=`", SECTIONS["tool"])) == Options.__optional_keys__


def test_its_error_tree_is_the_real_one():
    drawn, above = set(), []
    for indent, name, kind in re.findall(r"(?m)^( *)([A-Z]\w+) +([a-z_]+)\b", SECTIONS["pyharness.errors"]):
        above[len(indent) // 2 :] = [name]
        drawn.add((["Exception", *above][-2], name, kind))
    real = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]
    assert drawn == {(each.__bases__[0].__name__, each.__name__, each.kind) for each in real}


def test_it_has_every_verb_with_its_options(capsys):
    def help_of(*verb):
        with pytest.raises(SystemExit):
            main([*verb, "--help"])
        return capsys.readouterr().out

    def options_in(text):
        return set(re.findall(r"--[a-z-]+", text))

    rows = re.findall(r"(?m)^\| `(\w+).*?\|(.*?)\|", SECTIONS["Command line"])
    listed = {verb: options_in(row) | (SERVER_OPTIONS if "server's" in row else set()) for verb, row in rows}
    verbs = re.findall(r"(?m)^    (\w+)", help_of())
    assert listed == {verb: options_in(help_of(verb)) - {"--help"} for verb in verbs}
