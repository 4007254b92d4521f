"""Graphs and pipelines: two ways to choose the next step."""
