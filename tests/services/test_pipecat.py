"""The Pipecat adapter in a real pipeline. Only the transcripts, the voice and the speaker are made up."""

import asyncio
import runpy
from types import SimpleNamespace

import pytest
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.processors.filters.identity_filter import IdentityFilter
from pipecat.services.settings import TTSSettings
from pipecat.services.tts_service import TTSService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.turns.user_turn_strategies import EagerUserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from pyharness import Agent
from pyharness.integrations.pipecat import HarnessProcessor
from pyharness.testing import Call, Stall
from tests.services.calls import (  # noqa: F401
    test_a_failure_is_spoken_as_the_fallback_line,
    test_a_write_that_is_interrupted_finishes_once_and_reaches_the_next_turn,
    test_answers_are_spoken_and_the_session_keeps_the_history,
)
from tests.services.offline import offline  # noqa: F401
from tests.test_docs import ROOT
from tests.voice import Booking, transcript, until

STICKY = b"\x11\x11"


class Mouth(TTSService):
    def __init__(self):
        settings = TTSSettings(model=None, voice=None, language=None)
        super().__init__(push_start_frame=True, push_stop_frames=True, settings=settings)
        self.said, self.sticks_at = [], None

    async def run_tts(self, text, context_id):
        self.said.append(text.strip())
        sample = STICKY * 150 if text.strip() == self.sticks_at else b"\x01\x01"
        yield frames.TTSAudioRawFrame(sample * 9600, self.sample_rate, 1, context_id=context_id)


class Speaker(BaseOutputTransport):
    """Plays at once, except that a sticky sentence takes a minute."""

    def __init__(self):
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_end_silence_secs=0))
        self.stuck = asyncio.Event()

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_audio_frame(self, frame):
        if STICKY * 8 in frame.audio:
            self.stuck.set()
            await asyncio.sleep(0.04)
        return True


class Caller(SimpleNamespace):
    async def begin(self, text=None):
        """The caller has said this much, and the recogniser expects no more."""
        await self.worker.queue_frame(frames.ProposedUserStartedSpeakingFrame())
        await self.began.get()
        if text is not None:
            await self.worker.queue_frame(frames.EagerTranscriptionFrame(text, "", ""))

    async def end(self, text):
        await self.worker.queue_frames(
            [
                frames.TranscriptionFrame(text, "", "", finalized=True),
                frames.ProposedUserStoppedSpeakingFrame(),
            ]
        )

    async def say(self, text):
        await self.begin()
        await self.end(text)

    async def pause(self):
        await self.listen(1)

    async def listen(self, replies):
        def played():
            return [each["content"] for each in self.context.get_messages() if each["role"] == "assistant"]

        await until(lambda: len(played()) >= replies)
        return played()


@pytest.fixture
async def dial(harness, server):
    running = []

    async def dial(*tools, **options):
        call = Caller(mouth=Mouth(), speaker=Speaker(), results=asyncio.Queue(), began=asyncio.Queue())
        call.context, errors = LLMContext([{"role": "system", "content": "Not for the harness."}]), []
        user, assistant = LLMContextAggregatorPair(
            call.context, user_params=LLMUserAggregatorParams(user_turn_strategies=EagerUserTurnStrategies())
        )
        user.add_event_handler("on_user_turn_started", lambda *_: call.began.put_nowait(None))
        agent = Agent("host", server.endpoint, tools=tools, **options)
        brain = HarnessProcessor(
            harness, agent, assistant=assistant, session="call", on_result=call.results.put_nowait
        )
        call.worker = PipelineWorker(Pipeline([user, brain, call.mouth, call.speaker, assistant]))
        call.worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame))
        running.append((call.worker, await start(call.worker), errors))
        return call

    yield dial
    for worker, task, errors in running:
        await worker.cancel()
        await task
        assert errors == []


async def start(worker):
    started, runner = asyncio.Event(), WorkerRunner(handle_sigint=False)
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    await runner.add_workers(worker)
    task = asyncio.create_task(runner.run())
    await started.wait()
    return task


@pytest.mark.parametrize("withdrawn", [False, True])
@pytest.mark.parametrize("early", [["Booking.", Call("book")], "Which day?", ["Which", Stall()]], ids=repr)
async def test_a_speculation_that_is_dropped_leaves_nothing(dial, server, early, withdrawn):
    booking = Booking()
    server.add(early, "All right.")
    call = await dial(booking.tool)
    await call.begin("Book a table")
    await server.wait_for_requests(1)
    if withdrawn:
        await call.worker.queue_frame(frames.UserTurnResponseCancelFrame())
    await call.end("Book a table, no, never mind")
    assert await call.listen(1) == call.mouth.said == ["All right."]
    assert transcript(server.requests[-1]) == ["user: Book a table, no, never mind"]
    assert booking.count == 0
    assert (await call.results.get()).output == "All right."


async def test_a_speculation_that_is_kept_is_not_requested_again(dial, server):
    booking = Booking()
    server.add(["Sure.", Call("book")], "Booked.")
    call = await dial(booking.tool)
    await call.begin("book a table")
    await server.wait_for_requests(1)
    assert (booking.count, call.mouth.said) == (0, [])
    await call.end("Book a table.")
    assert await call.listen(2) == ["Sure.", "Booked."]
    assert (booking.count, len(server.requests)) == (1, 2)


@pytest.mark.parametrize(
    ("sticks_at", "seen"),
    [
        ("On Friday?", ["user: Book a table", "assistant: For nine people?", "user: Yes"]),
        ("For nine people?", ["user: Book a table\n\nYes"]),
    ],
)
async def test_the_model_sees_only_what_was_played_and_a_cut_read_back_confirms_nothing(
    dial, server, sticks_at, seen
):
    booking = Booking(read_back=True)
    server.add("For nine people? On Friday?", Call("book"), "Nine people, on Friday?", Call("book"), "Done.")
    call = await dial(booking.tool)
    call.mouth.sticks_at = sticks_at
    await call.say("Book a table")
    await call.speaker.stuck.wait()
    await call.say("Yes")
    await call.listen(len(seen) // 2 + 1)
    assert transcript(server.requests[1]) == seen
    assert booking.count == 0
    await call.say("Yes")
    await call.listen(len(seen) // 2 + 2)
    assert booking.count == 1


async def test_hanging_up_closes_the_stream(dial, server):
    server.add(["Well", Stall()])
    call = await dial()
    await call.say("Hello")
    await server.wait_for_requests(1)
    await call.worker.cancel()
    await server.wait_for_disconnects(1)
    assert (await call.results.get()).status == "terminated"


async def test_the_example_greets_before_the_pipeline_ends(harness, server):
    server.add("Good evening.")
    pipeline = runpy.run_path(ROOT / "examples/pipecat_bot.py")["pipeline"]
    mouth, transport = Mouth(), SimpleNamespace(input=IdentityFilter, output=Speaker)
    agent = Agent("host", server.endpoint)
    worker = PipelineWorker(pipeline(harness, agent, transport, IdentityFilter(), mouth, "call"))
    task = await start(worker)
    await worker.queue_frames([frames.LLMRunFrame(), frames.EndFrame()])
    await task
    assert (transcript(server.requests[0]), mouth.said) == (["user: Greet the caller."], ["Good evening."])
