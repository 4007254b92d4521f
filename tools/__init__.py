"""Packaging: the vendored wheels and the offline bundle. Nothing here is installed with pyharness."""
