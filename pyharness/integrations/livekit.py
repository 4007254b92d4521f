"""A LiveKit agent whose replies come from a harness. It needs the `livekit` extra.

A run follows its speech: it is committed when LiveKit would let a tool of its own run, cancelled when the
speech is interrupted or dropped, and then told what was played.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NoReturn, Unpack

from livekit import agents
from livekit.agents import llm
from livekit.agents.types import FlushSentinel
from livekit.agents.voice import SpeechHandle

# Nothing public tells `llm_node` which speech it is generating.
from livekit.agents.voice.agent_activity import _SpeechHandleContextVar

from pyharness import Flush, Harness, Text
from pyharness.errors import UsageError
from pyharness.harness import Target
from pyharness.integrations.dialogue import Dialogue, Options, Reply
from pyharness.kernel.execution import log

__all__ = ["HarnessAgent"]

_CHANGES: Any = ("conversation_item_added", "user_state_changed", "agent_state_changed")


class _NoModel(llm.LLM[Any]):
    """LiveKit calls `llm_node` only for an agent that has a model."""

    def chat(self, **options: Any) -> NoReturn:
        raise UsageError("a HarnessAgent has no LiveKit model: its replies come from `llm_node`")


class HarnessAgent(agents.Agent):
    """Instructions and tools belong to `agent`. Speech recognition and synthesis belong to the session."""

    def __init__(self, harness: Harness, agent: Target, **options: Unpack[Options]) -> None:
        super().__init__(instructions="", llm=_NoModel())
        self._dialogue = Dialogue(harness, agent, options)
        self._following: dict[asyncio.Task[None], SpeechHandle | None] = {}

    async def llm_node(
        self, chat_ctx: llm.ChatContext, tools: list[llm.Tool], model_settings: agents.ModelSettings
    ) -> AsyncIterator[str | FlushSentinel]:
        speech = _SpeechHandleContextVar.get()
        # The model must first learn how much of the last reply was heard.
        if cut := [task for task, other in self._following.items() if other and _is_over(other)]:
            await asyncio.wait(cut)
        reply = self._dialogue.start([(each.role, each.text_content or "") for each in chat_ctx.messages()])
        if reply is None:
            return
        self._spawn(self._follow(reply, speech), speech)
        self._spawn(reply.finish(), None)
        async for event in reply.run:
            if isinstance(event, Text):
                yield event.text
            elif isinstance(event, Flush):
                yield FlushSentinel()

    async def _follow(self, reply: Reply, speech: SpeechHandle) -> None:
        session = self.session

        def commit_if_confirmed(event: object = None) -> None:
            waits = session.user_state == "speaking" and session.agent_state != "speaking"
            if speech.scheduled and not speech.interrupted and not (waits and speech.allow_interruptions):
                reply.commit()

        for change in _CHANGES:
            session.on(change, commit_if_confirmed)
        played = asyncio.ensure_future(speech.wait_for_playout())
        try:
            commit_if_confirmed()
            await speech.wait_if_not_interrupted([played])
        finally:
            reply.cancel()  # which does nothing to a run that has ended
            for change in _CHANGES:
                session.off(change, commit_if_confirmed)
        await played
        said = next((item for item in speech.chat_items if item.type == "message"), None)
        if reply.committed and (said is None or said.interrupted):
            await reply.run.heard((said and said.text_content) or "")

    def _spawn(self, work: Coroutine[Any, Any, None], speech: SpeechHandle | None) -> None:
        def forget(task: "asyncio.Task[None]") -> None:
            del self._following[task]
            if not task.cancelled() and (error := task.exception()):
                log.error("a turn of a LiveKit session was not completed (%s)", type(error).__name__)

        task = asyncio.create_task(work)
        self._following[task] = speech
        task.add_done_callback(forget)


def _is_over(speech: SpeechHandle) -> bool:
    return bool(speech.interrupted or speech.done())
