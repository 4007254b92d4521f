"""Calls that go the same way in each framework. A test module imports them, and supplies `dial`."""

from pyharness.testing import Call, Fail
from tests.voice import Booking, transcript


async def test_answers_are_spoken_and_the_session_keeps_the_history(dial, server):
    server.add(["We open", " at noon."], "Until ten.")
    call = await dial()
    await call.say("When do you open?")
    await call.listen(1)
    await call.say("And close?")
    await call.listen(2)
    assert call.mouth.said == ["We open at noon.", "Until ten."]
    assert transcript(server.requests[-1]) == [
        "user: When do you open?",
        "assistant: We open at noon.",
        "user: And close?",
    ]
    assert (await call.results.get()).output == "We open at noon."


async def test_a_write_that_is_interrupted_finishes_once_and_reaches_the_next_turn(dial, server):
    booking = Booking(slow=True)
    server.add(["One moment.", Call("book")], "It is booked.")
    call = await dial(booking.tool)
    await call.say("Book a table")
    await booking.begun.wait()
    await call.pause()
    assert call.mouth.said == ["One moment."]  # it did not wait in a sentence buffer
    await call.say("Did it work?")
    assert (await call.results.get()).status == "terminated"
    booking.may_finish.set()
    assert (await call.results.get()).output == "It is booked."
    assert booking.count == 1
    assert transcript(server.requests[-1]) == [
        "user: Book a table",
        "assistant: One moment. book()",
        "tool: booked",
        "user: Did it work?",
    ]


async def test_a_failure_is_spoken_as_the_fallback_line(dial, server):
    server.add(Fail(400))
    call = await dial(fallback="Please hold.")
    await call.say("Hello")
    assert await call.listen(1) == ["Please hold."]
    assert (await call.results.get()).status == "failed"
