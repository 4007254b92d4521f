"""The LiveKit adapter in a real AgentSession. Only the recogniser, the voice and the speaker are made up."""

import asyncio
import contextlib
import runpy
from types import SimpleNamespace

import pytest
from livekit import rtc
from livekit.agents import DEFAULT_API_CONNECT_OPTIONS, AgentSession, stt, tts
from livekit.agents.voice import io

from pyharness import Agent, Harness
from pyharness.integrations.livekit import HarnessAgent
from pyharness.testing import Call, Stall
from tests.services.calls import (  # noqa: F401
    test_a_failure_is_spoken_as_the_fallback_line,
    test_a_write_that_is_interrupted_finishes_once_and_reaches_the_next_turn,
    test_answers_are_spoken_and_the_session_keeps_the_history,
)
from tests.services.offline import offline  # noqa: F401
from tests.test_docs import ROOT
from tests.voice import Booking, transcript, until

Heard = stt.SpeechEventType


class Ears(stt.STT):
    def __init__(self):
        super().__init__(capabilities=stt.STTCapabilities(streaming=True, interim_results=True))
        self.events = asyncio.Queue()

    def hear(self, kind, text=""):
        self.events.put_nowait(stt.SpeechEvent(kind, alternatives=[stt.SpeechData("en", text, confidence=1)]))

    def begin(self, text):
        """The caller has said this much, and LiveKit generates on it."""
        self.hear(Heard.START_OF_SPEECH)
        self.hear(Heard.PREFLIGHT_TRANSCRIPT, text)

    def end(self, text):
        self.hear(Heard.FINAL_TRANSCRIPT, text)
        self.hear(Heard.END_OF_SPEECH)

    def say(self, text):
        self.hear(Heard.START_OF_SPEECH)
        self.end(text)

    async def _recognize_impl(self, buffer, **options):
        raise NotImplementedError

    def stream(self, **options):
        ears = self

        class Stream(stt.RecognizeStream):
            async def _run(self):
                while True:
                    self._event_ch.send_nowait(await ears.events.get())

        return Stream(stt=self, conn_options=DEFAULT_API_CONNECT_OPTIONS)


class Mouth(tts.TTS):
    def __init__(self):
        super().__init__(capabilities=tts.TTSCapabilities(streaming=False), sample_rate=8000, num_channels=1)
        self.said = []

    def synthesize(self, text, *, conn_options=DEFAULT_API_CONNECT_OPTIONS):
        class Stream(tts.ChunkedStream):
            async def _run(self, output):
                output.initialize(request_id="1", sample_rate=8000, num_channels=1, mime_type="audio/pcm")
                output.push(bytes(8000))

        self.said.append(text.strip())
        return Stream(tts=self, input_text=text, conn_options=conn_options)


class Microphone(io.AudioInput):
    async def __anext__(self):
        await asyncio.sleep(0.02)
        return rtc.AudioFrame.create(8000, 1, 160)


class Speaker(io.AudioOutput):
    """Plays at once, unless it is told to stick after some words."""

    def __init__(self):
        super().__init__(label="speaker", capabilities=io.AudioOutputCapabilities(pause=False))
        self.sticks_after, self.playing = None, False

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self.playing:
            self.playing = True
            self.on_playback_started(created_at=0)

    def flush(self):
        super().flush()
        if self.sticks_after is None:
            self._finish(interrupted=False)

    def clear_buffer(self):
        words, self.sticks_after = self.sticks_after, None
        self._finish(interrupted=True, synchronized_transcript=words)

    def _finish(self, **how):
        if self.playing:
            self.playing = False
            self.on_playback_finished(playback_position=0.1, **how)


class Caller(SimpleNamespace):
    async def say(self, text):
        self.ears.say(text)

    async def pause(self):
        await until(lambda: self.session.agent_state == "speaking" and not self.speaker.playing)

    async def listen(self, replies):
        def played():
            return [each.text_content for each in self.session.history.messages() if each.role == "assistant"]

        await until(lambda: len(played()) >= replies)
        return played()


@pytest.fixture
async def dial(harness, server):
    async def dial(*tools, **options):
        call = Caller(ears=Ears(), mouth=Mouth(), speaker=Speaker(), results=asyncio.Queue())
        turns = {"turn_detection": "stt", "endpointing": {"min_delay": 0}}
        call.session = AgentSession(
            stt=call.ears, tts=call.mouth, vad=None, turn_handling=turns, aec_warmup_duration=None
        )
        call.session.input.audio, call.session.output.audio = Microphone(label="microphone"), call.speaker
        agent = Agent("host", server.endpoint, tools=tools, **options)
        await call.session.start(
            HarnessAgent(harness, agent, session="call", on_result=call.results.put_nowait)
        )
        calls.push_async_callback(call.session.aclose)
        return call

    async with contextlib.AsyncExitStack() as calls:
        yield dial


@pytest.mark.parametrize("early", [["Booking.", Call("book")], "Which day?", ["Which", Stall()]], ids=repr)
async def test_a_preemptive_generation_that_is_dropped_leaves_nothing(dial, server, early):
    booking = Booking()
    server.add(early, "All right.")
    call = await dial(booking.tool)
    call.ears.begin("Book a table")
    await server.wait_for_requests(1)
    call.ears.end("Book a table, no, never mind")
    assert await call.listen(1) == call.mouth.said == ["All right."]
    assert transcript(server.requests[-1]) == ["user: Book a table, no, never mind"]
    assert booking.count == 0
    assert (await call.results.get()).output == "All right."


async def test_a_preemptive_generation_that_is_kept_is_not_requested_again(dial, server):
    look, booking = Booking(name="look", effect="read"), Booking()
    server.add([Call("look"), Call("book")], "Booked.")
    call = await dial(look.tool, booking.tool)
    call.ears.begin("book a table")
    await look.begun.wait()
    await asyncio.sleep(0.05)  # time for a write that did not wait
    assert booking.count == 0
    call.ears.end("Book a table.")
    assert await call.listen(1) == ["Booked."]
    assert (look.count, booking.count, len(server.requests)) == (1, 1, 2)


@pytest.mark.parametrize("heard", ["Shall I book for", ""])
async def test_the_model_sees_only_what_was_played_and_a_cut_read_back_confirms_nothing(dial, server, heard):
    booking = Booking(read_back=True)
    server.add("Shall I book for nine people on Friday?", Call("book"), "Nine people, on Friday?")
    call = await dial(booking.tool)
    call.speaker.sticks_after = heard
    call.ears.say("Book a table")
    await call.results.get()
    await until(lambda: call.speaker.playing)
    call.ears.say("Yes")
    await call.results.get()
    seen = (
        ["user: Book a table", f"assistant: {heard}", "user: Yes"] if heard else ["user: Book a table\n\nYes"]
    )
    assert transcript(server.requests[1]) == seen
    assert booking.count == 0


async def test_a_greeting_is_prompted_by_the_instructions_of_generate_reply(dial, server):
    server.add("Good evening.")
    call = await dial()
    await call.session.generate_reply(instructions="Greet the caller.")
    assert (transcript(server.requests[0]), call.mouth.said) == (
        ["user: Greet the caller."],
        ["Good evening."],
    )


async def test_hanging_up_closes_the_stream(dial, server):
    server.add(["Well", Stall()])
    call = await dial()
    await call.session.generate_reply(user_input="Hello").wait_if_not_interrupted(
        [asyncio.ensure_future(server.wait_for_requests(1))]
    )
    await call.session.aclose()
    await server.wait_for_disconnects(1)
    assert (await call.results.get()).status == "terminated"


async def test_what_was_played_before_a_hang_up_is_recorded(dial, server, harness, db):
    server.add("That comes to ninety euros.")
    call = await dial()
    call.speaker.sticks_after = "That comes"
    call.ears.say("How much?")
    result = await call.results.get()
    await until(lambda: call.speaker.playing)
    await call.session.aclose()
    await harness.aclose()
    async with Harness(db) as reopened:
        assert b'{"text":"That comes"}' in (await reopened.store.read([result.run_id]))[0]


async def test_the_example_answers(harness, server):
    server.add("Good evening.")
    answer = runpy.run_path(ROOT / "examples/livekit_agent.py")["answer"]
    async with AgentSession(vad=None, turn_handling={"turn_detection": "manual"}) as session:
        await answer(harness, Agent("host", server.endpoint), session, "call")
        assert [each.text_content for each in session.history.messages()][-1] == "Good evening."
