"""What the tests of sessions, speech and the voice adapters share."""

import asyncio

from pyharness import Text, tool


def transcript(request):
    """A request's messages as `role: content`, without the instructions. A call shows as `name()`."""
    lines = []
    for message in request["messages"]:
        calls = [f"{call['function']['name']}()" for call in message.get("tool_calls", ())]
        if message["role"] != "system":
            lines.append(" ".join(filter(None, [f"{message['role']}:", message["content"], *calls])))
    return lines


async def first_text(run):
    return await anext(event.text async for event in run if isinstance(event, Text))


async def spoken(run):
    return "".join([event.text async for event in run if isinstance(event, Text)])


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


class Booking:
    """A write that counts its calls, and with `slow` does not finish until it is let."""

    def __init__(self, *, slow=False, **options):
        self.count = 0
        self.begun, self.may_finish = asyncio.Event(), asyncio.Event()
        if not slow:
            self.may_finish.set()

        async def book() -> str:
            """Book a table."""
            self.count += 1
            self.begun.set()
            await self.may_finish.wait()
            return "booked"

        self.tool = tool(book, **options)
