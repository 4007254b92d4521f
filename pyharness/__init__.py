"""A small, auditable LLM-agent harness for self-hosted models. The error tree is in `pyharness.errors`."""

from pyharness._core import Loop, LoopDetector, __version__
from pyharness.agent.agent import Agent
from pyharness.agent.models import share
from pyharness.errors import HarnessError, ToolError
from pyharness.flows.flow import END
from pyharness.flows.graph import Graph
from pyharness.flows.pipeline import Pipeline
from pyharness.harness import Harness
from pyharness.kernel.breakers import Breaker
from pyharness.kernel.context import Context
from pyharness.kernel.events import Flush, Reasoning, Text, ToolCall, ToolResult
from pyharness.kernel.execution import Escalation
from pyharness.kernel.limits import Budget, Usage
from pyharness.kernel.result import Pending, Result, Status
from pyharness.kernel.run import Run
from pyharness.kernel.supervision import Default, Restart
from pyharness.kernel.tool import Tool, tool
from pyharness.model import Endpoint, Price

__all__ = [
    "END",
    "Agent",
    "Breaker",
    "Budget",
    "Context",
    "Default",
    "Endpoint",
    "Escalation",
    "Flush",
    "Graph",
    "Harness",
    "HarnessError",
    "Loop",
    "LoopDetector",
    "Pending",
    "Pipeline",
    "Price",
    "Reasoning",
    "Restart",
    "Result",
    "Run",
    "Status",
    "Text",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "Usage",
    "__version__",
    "share",
    "tool",
]
