"""`pyharness chat`: a conversation in the terminal."""

import argparse
import sys
import uuid
from typing import Any

from pyharness import Agent, Harness, Result, Run, Text, ToolCall, ToolResult
from pyharness.cli.decisions import user_name
from pyharness.cli.loading import load
from pyharness.cli.server import add_server_options, endpoint_from
from pyharness.cli.terminal import safe
from pyharness.kernel.codec import encode


def register(verbs: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = verbs.add_parser("chat", help="talk to an agent, or to the bare model")
    parser.add_argument("agent", nargs="?", metavar="MODULE:AGENT")
    parser.add_argument("--store", default=":memory:", help="where to record it (nowhere)")
    parser.add_argument("--session", help="a session of that store to continue")
    parser.add_argument("--key", metavar="FILE", help="a private key to sign the record with")
    add_server_options(parser)
    parser.set_defaults(run=chat)


def chat(args: argparse.Namespace) -> int:
    agent = load(args.agent) if args.agent else Agent("chat", endpoint_from(args))
    session, failed = args.session or f"chat-{uuid.uuid4().hex[:12]}", False
    with Harness(args.store, key=args.key) as harness:
        if sys.stdin.isatty():
            print(safe(f"Session {session}. Ctrl-C interrupts a reply, and Ctrl-D ends."))
        while (line := _ask("you> ")) is not None:
            try:
                if line.strip():
                    failed = _turn(harness, agent, line, session).status != "completed"
            except KeyboardInterrupt:
                print("\n(interrupted)")
    return int(failed)


def _turn(harness: Harness, agent: Any, line: str, session: str) -> Result:
    async def start() -> Result:
        return await stream(harness.start(agent, line, session=session))

    async def resume(run_id: str) -> Result:
        return await stream(harness.start_resume(agent, run_id))

    result = harness.wait(start())
    while approvals := [pending for pending in result.pending if pending.kind == "approval"]:
        for pending in approvals:
            answer = _ask(safe(f"Approve {pending.name} {encode(pending.arguments).decode()}? [y/N] ")) or ""
            approved = answer.strip().lower() in ("y", "yes")
            harness.wait(
                harness.decide(result.run_id, pending.id, "approve" if approved else "reject", by=user_name())
            )
        result = harness.wait(resume(result.run_id))
    return result


async def stream(run: Run) -> Result:
    """Print a run's text and calls as they come, then its error if it has one."""
    spoke = mid_line = False
    async for event in run:
        if isinstance(event, Text):
            print(safe(event.text if mid_line else event.text.lstrip(" ")), end="", flush=True)
            spoke = mid_line = True
        elif isinstance(event, ToolCall | ToolResult):
            line = (
                f"-> {event.name} {event.arguments}" if isinstance(event, ToolCall) else f"<- {event.result}"
            )
            print("\n" * mid_line + safe(f"  {' '.join(line[:200].split())}"), flush=True)
            mid_line = False
    result = await run
    if mid_line:
        print()
    if result.error is not None:
        print(safe(f"{result.status}: {result.error}"), file=sys.stderr)
    elif result.status == "completed" and (result.escalation or not spoke):
        print(safe(encode(result.output).decode()))
    return result


def _ask(prompt: str) -> str | None:
    try:
        return input(prompt if sys.stdin.isatty() else "").lstrip("\ufeff")
    except EOFError:
        return None
