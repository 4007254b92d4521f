"""Installs the named extras, or all of them, in this Python, and makes the checkout importable there.

pip would compile the extension again for each environment. The one that `make build` made serves them all.
"""

import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main(names: list[str]) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    if unknown := set(names) - extras.keys():
        sys.exit(f"There is no extra {', '.join(sorted(unknown))}. The extras are: {', '.join(extras)}.")
    wanted = project["dependencies"] + [each for name in names or extras for each in extras[name]]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
    Path(sysconfig.get_path("purelib"), "pyharness.pth").write_text(f"{ROOT}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
