#!/bin/sh
# usage: conda.sh DIR PACKAGE   Installs a package from conda-forge in DIR, only once.
set -eu
[ -e "$1/.ready" ] && exit
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "These tests install their servers from conda-forge, which takes micromamba, mamba or conda." >&2
    echo "Put one of them on the PATH and run this again." >&2
    exit 1
}
rm -rf "$1"
"$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2"
touch "$1/.ready"
