"""Burr with its database put into WAL mode by hand, which it has no option for: one sync a commit."""

from functools import partial

from . import burr

rally = partial(burr.rally, journal_mode="WAL")
