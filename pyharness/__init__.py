"""A small, auditable LLM-agent harness for self-hosted models."""
