"""Adapters to other packages. Each needs its extra, and nothing else in pyharness imports them."""
