"""Who takes part, at which version, and what each stores. Each peer lives in an environment of its own.

A contender is the module of its name. It offers one or both of two async context managers: `chat(ChatSetup)`,
which yields an `Ask`, and `rally(RallySetup)`, which yields a `Play`. One that chats also has `IMPORTS`.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# Set before any contender is imported, as several call home by default.
os.environ.update(
    DO_NOT_TRACK="1",
    AGNO_TELEMETRY="false",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    can: tuple[str, ...]
    stores: str
    requirements: tuple[str, ...] = ()  # With none, it runs in this Python.
    peer: bool = True  # Whether ratios are taken against it.

    def python(self) -> Path:
        """Its interpreter. The environment is made on first use, and again when the pins change."""
        if not self.requirements:
            return Path(sys.executable)
        folder = cache() / f"peers-{sys.implementation.cache_tag}" / self.requirements[0].partition("==")[0]
        python, stamp, pins = folder / "bin/python", folder / "pins.txt", "\n".join(self.requirements)
        if not (python.exists() and stamp.exists() and stamp.read_text() == pins):
            print(f"Installing {self.title} in {folder}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *self.requirements], check=True)
            stamp.write_text(pins)
        return python


def cache() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyharness"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


_CHAT = ("chat",)
_RALLY = ("rally in memory", "rally on disk")
_BURR = ("apache-burr==0.43.0",)
_FLOOR = "Nothing, and it checks nothing: a floor, not in the ratios"
_OPENAI = "openai==3.77.0"

CONTENDERS = [
    Contender(
        "pyharness",
        "pyharness",
        _CHAT + _RALLY,
        "Every step, hash-chained: synced to SQLite or PostgreSQL where the row says so, else in memory",
        peer=False,
    ),
    Contender("agno", "agno", _CHAT, "Nothing", ("agno==3.1.10", _OPENAI)),
    Contender(
        "langgraph",
        "LangGraph",
        (*_CHAT, *_RALLY, "rally on PostgreSQL"),
        "Agents: nothing. Graphs: a checkpoint a step, in memory, in a synced SQLite file or in PostgreSQL",
        (
            "langgraph==1.3.6",
            "langgraph-checkpoint-sqlite==3.2.0",
            "langgraph-checkpoint-postgres==3.3.1",
            "psycopg[binary]==3.3.11",
            "langchain==1.7.1",
            "langchain-openai==1.8.11",
            _OPENAI,
        ),
    ),
    Contender("openai_agents", "OpenAI Agents", _CHAT, "Nothing", ("openai-agents==0.30.0", _OPENAI)),
    Contender("pydantic_ai", "Pydantic AI", _CHAT, "Nothing", ("pydantic-ai-slim[openai]==2.85.0", _OPENAI)),
    Contender(
        "burr",
        "Burr",
        _RALLY,
        "The state after each step: by reference in memory, or in SQLite, blocking the loop while it syncs",
        _BURR,
    ),
    Contender(
        "burr_wal",
        "Burr, WAL by hand",
        ("rally on disk",),
        "The same, with its database retuned by hand: shown, but not in the ratios",
        _BURR,
        peer=False,
    ),
    Contender(
        "dbos", "DBOS", ("rally on disk",), "Each step's output, in a synced SQLite file", ("dbos==3.9.0",)
    ),
    Contender("httpx_loop", "bare httpx loop", _CHAT, _FLOOR, peer=False),
    Contender("socket_loop", "bare socket loop", _CHAT, _FLOOR, peer=False),
]
