"""Agents: the loop, tools, typed output and history."""
