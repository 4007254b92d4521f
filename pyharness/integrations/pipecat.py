"""A Pipecat processor that takes the place of the LLM service. It needs the `pipecat` extra.

A run is committed when the user's turn has stopped, and none of its text is pushed before. An interruption
cancels it, and it is then told what had reached the assistant aggregator, which is what was played.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, Unpack

from pipecat.frames.frames import (
    CancelFrame,
    EndFrame,
    Frame,
    InterruptionFrame,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    UserTurnResponseCancelFrame,
)
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor

from pyharness import Flush, Harness, Text
from pyharness.harness import Target
from pyharness.integrations.dialogue import Dialogue, Message, Options, Reply

__all__ = ["HarnessProcessor"]

SETTLE_SECONDS = 1.0  # for an interruption to reach the end of the pipeline


class _Speech:
    """A reply on its way to the caller. Each pause ends a response, so that no text waits in a buffer."""

    def __init__(self, reply: Reply, since: int) -> None:
        self.reply = reply
        self.since = since  # the id of the frame that confirmed it: ids rise with time
        self.task: asyncio.Task[None] | None = None  # while it is pushing text
        self.unplayed: list[int] = []  # the ids of the frames that began its responses
        self.played: list[str] = []


class HarnessProcessor(FrameProcessor):
    """Put it straight after the user aggregator. `assistant` is the pipeline's assistant aggregator."""

    def __init__(
        self,
        harness: Harness,
        agent: Target,
        *,
        assistant: LLMAssistantAggregator,
        **options: Unpack[Options],
    ) -> None:
        # With a queue, the frame that confirms or withdraws a speculation could overtake it.
        super().__init__(enable_direct_mode=True)
        self._dialogue = Dialogue(harness, agent, options)
        self._user_speaks = False
        self._held: Reply | None = None
        self._speeches: list[_Speech] = []
        self._playing: _Speech | None = None
        self._settled = asyncio.Event()
        self._settled.set()
        self._tasks: set[asyncio.Task[None]] = set()
        assistant.add_event_handler("on_before_process_frame", self._on_played)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, LLMContextFrame):
            await self._answer(frame)
            return
        if isinstance(frame, UserStartedSpeakingFrame):
            self._user_speaks = True
        elif isinstance(frame, UserStoppedSpeakingFrame):
            self._user_speaks = False
            self._commit(frame)
        elif isinstance(frame, UserTurnResponseCancelFrame):
            self._drop_held()
        elif isinstance(frame, InterruptionFrame | CancelFrame):
            if self._speeches:
                self._settled.clear()
            self._drop_held()
            _silence(self._speeches)
        elif isinstance(frame, EndFrame):
            self._drop_held()
            if speaking := [speech.task for speech in self._speeches if speech.task]:
                await asyncio.wait(speaking)
        await self.push_frame(frame, direction)

    async def cleanup(self) -> None:
        self._drop_held()
        _silence(self._speeches)
        if self._tasks:
            await asyncio.wait(self._tasks)
        await super().cleanup()  # type: ignore[no-untyped-call, unused-ignore]

    async def _answer(self, frame: LLMContextFrame) -> None:
        self._drop_held()
        speculative = frame.speculation or self._user_speaks
        if not self._settled.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), SETTLE_SECONDS)
        self._held = self._dialogue.start([_as_message(each) for each in frame.context.get_messages()])
        if self._held is not None:
            self._spawn(self._held.finish())
        if not speculative:
            self._commit(frame)

    def _commit(self, frame: Frame) -> None:
        reply, self._held = self._held, None
        if reply is not None:
            reply.commit()
            speech = _Speech(reply, frame.id)
            before = [other.task for other in self._speeches if other.task]
            speech.task = self._spawn(self._speak(speech, before))
            self._speeches.append(speech)

    def _drop_held(self) -> None:
        if self._held is not None:
            self._held.cancel()
            self._held = None

    async def _speak(self, speech: _Speech, before: "list[asyncio.Task[None]]") -> None:
        if before:
            await asyncio.wait(before)
        responding = False
        async for event in speech.reply.run:
            if isinstance(event, Text):
                if not responding:
                    start, responding = LLMFullResponseStartFrame(), True
                    speech.unplayed.append(start.id)
                    await self.push_frame(start)
                await self.push_frame(LLMTextFrame(event.text))
            elif isinstance(event, Flush) and responding:
                responding = False
                await self.push_frame(LLMFullResponseEndFrame())
        if responding:
            await self.push_frame(LLMFullResponseEndFrame())
        speech.task = None
        self._forget_played()

    async def _on_played(self, assistant: LLMAssistantAggregator, frame: Frame) -> None:
        cut = isinstance(frame, InterruptionFrame | CancelFrame)
        if isinstance(frame, LLMFullResponseStartFrame):
            self._playing = next((each for each in self._speeches if frame.id in each.unplayed), None)
        elif self._playing is not None and (cut or isinstance(frame, LLMFullResponseEndFrame)):
            speech, self._playing = self._playing, None
            speech.played.append(assistant.aggregation_string().strip())
            if not cut:
                del speech.unplayed[0]
                self._forget_played()
        # An interruption may get here after the next reply has begun.
        if cut and (earlier := [each for each in self._speeches if each.since < frame.id]):
            _silence(earlier)
            for speech in earlier:
                self._report(speech)
            self._settled.set()

    def _forget_played(self) -> None:
        for speech in [each for each in self._speeches if not (each.task or each.unplayed)]:
            if speech.played and not any(speech.played):  # the synthesis failed
                self._report(speech)
            elif not speech.reply.cancelled:
                self._speeches.remove(speech)

    def _report(self, speech: _Speech) -> None:
        self._speeches.remove(speech)
        self._spawn(speech.reply.run.heard(" ".join(speech.played).strip()))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        async def report_failure() -> None:
            try:
                await work
            except Exception as error:
                await self.push_error(f"a turn was not completed: {error}", exception=error)

        task = asyncio.create_task(report_failure())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # if it was cancelled before it began
        return task


def _silence(speeches: list[_Speech]) -> None:
    for speech in speeches:
        speech.reply.cancel()
        if speech.task is not None:
            speech.task.cancel()


def _as_message(message: Any) -> Message:
    """A provider's own message has no role, and a part that is not text has no words."""
    fields = message if isinstance(message, dict) else {}
    content = fields.get("content") or ""
    if not isinstance(content, str):
        content = " ".join(part["text"] for part in content if part.get("type") == "text")
    return fields.get("role", ""), content
