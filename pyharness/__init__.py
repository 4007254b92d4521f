"""A small, auditable LLM-agent harness for self-hosted models."""

from pyharness._core import Loop, LoopDetector

__all__ = ["Loop", "LoopDetector"]
