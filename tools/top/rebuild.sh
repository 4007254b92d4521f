#!/bin/sh
# Checks the bundle, then builds the wheel from source/ into rebuilt/ with no network: ./rebuild.sh [--zig]
exec sh "$(dirname "$0")/tools/python.sh" rebuild "$@"
