"""Tools that show what ran, and that end when a test says so."""

import asyncio

from pyharness import Context, tool


class Probe:
    """A tool of one argument. Each call takes the next outcome, and the last is used again."""

    def __init__(self, name, *outcomes, held=False, **options):
        self.calls, self.keys, self.cancelled = [], [], 0
        self.entered, self.release = asyncio.Event(), asyncio.Event()
        if not held:
            self.release.set()

        async def run(ctx: Context, item: str = "") -> str:
            outcome = outcomes[min(len(self.calls), len(outcomes) - 1)] if outcomes else f"{name} ok"
            self.calls.append(item)
            self.keys.append(ctx.key)
            self.entered.set()
            try:
                if not self.release.is_set():
                    await self.release.wait()
            except asyncio.CancelledError:
                self.cancelled += 1
                raise
            if isinstance(outcome, type):
                raise outcome("no luck")
            return outcome

        self.tool = tool(run, name=name, **options)

    def __call__(self, ctx, item=""):
        """Call it as a step. A function that does so gets `item` as its one input."""
        return ctx.call(self.tool, item)


def told(server):
    """The tool results in the last request."""
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool"]


async def until(condition):
    """Waits for something that no event announces. `condition` may be async."""
    while not (await value if asyncio.iscoroutine(value := condition()) else value):
        await asyncio.sleep(0.002)


async def settled(harness):
    async def nothing_pending():
        return not await harness.pending()

    await until(nothing_pending)


def kinds(result):
    return [pending.kind for pending in result.pending]
