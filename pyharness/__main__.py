"""`python -m pyharness` is the `pyharness` command."""

from pyharness.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
