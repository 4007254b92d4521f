#!/bin/sh
# Checks the bundle, then installs pyharness with no network: ./install.sh VENV [WHEEL]
exec sh "$(dirname "$0")/tools/python.sh" install "$@"
