"""Streaming chat completions from OpenAI-compatible servers."""

from pyharness._core import Reply
from pyharness.model.client import Client
from pyharness.model.endpoint import Endpoint
from pyharness.model.price import Price
from pyharness.model.transport import Listener

__all__ = ["Client", "Endpoint", "Listener", "Price", "Reply"]
