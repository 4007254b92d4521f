# Runs offline.py with $PYTHON, or else with the first Python on PATH that is new enough to read it.
new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

if [ -z "${PYTHON:-}" ]; then
    for PYTHON in python3 python3.13 python3.12 python3.11 python3; do
        new_enough "$PYTHON" && break
    done
fi
if ! new_enough "$PYTHON"; then
    found=$("$PYTHON" --version 2>&1) || found="not there"
    echo "pyharness needs Python 3.11 or newer, and $PYTHON is $found. Set PYTHON to one." >&2
    exit 1
fi
exec "$PYTHON" -I "$(dirname "$0")/offline.py" "$@"
