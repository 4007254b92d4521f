"""Finds the runnable that a command line names."""

import importlib
import os
import sys
from functools import reduce
from typing import Any

from pyharness.errors import UsageError


def load(target: str) -> Any:
    """The object at `module:name`, where the module may be in the current folder."""
    module_name, _, name = target.partition(":")
    if not module_name or not name or module_name.startswith(".") or module_name.endswith(".py"):
        raise UsageError(f"{target!r} is not of the form module:name, as in support:agent for support.py")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"cannot import {module_name}: {error}; run this in the folder that holds it"
        ) from None
    except Exception as error:
        raise UsageError(
            f"cannot import {module_name}: it raised {type(error).__name__}: {error}; "
            f'`python -c "import {module_name}"` shows where'
        ) from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{module_name} has nothing called {name!r}") from None
