"""Sessions: one foreground run at a time, and a bounded cache of what their runs add to history.

The store is the truth. Each turn begins by asking it what has changed.
"""

import asyncio
from collections import OrderedDict
from math import inf
from time import monotonic, time
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from pyharness._core import Journal, read_run
from pyharness.errors import Cancelled, SessionBusy, UsageError
from pyharness.journal import Store

if TYPE_CHECKING:
    from pyharness.kernel.execution import Execution

OnBusy = Literal["queue", "interrupt", "reject"]
EXECUTING = ("initializing", "running", "retrying")
GRACE_SECONDS = 1.0
POLL_SECONDS = 0.02  # for what another process is doing
MAX_CACHED_SESSIONS = 1000
MAX_CACHED_BYTES = 64 << 20


def session_name(session: str, user: str | None = None, app: str | None = None) -> str:
    """The name in the store: `session`, `user/session` or `app/user/session`."""
    if not isinstance(session, str) or not session or not isinstance(user, str | None) or user == "":
        raise UsageError(f"session= and user= must be text that is not empty, not {session!r} and {user!r}")
    parts = [app, user or "", session] if app else [user, session] if user else [session]
    return "/".join(quote(part, safe=" +@:") if "/" in part or "%" in part else part for part in parts)


class Turn:
    """What later turns need of a run."""

    __slots__ = (
        *("agent", "cut_off", "ended", "events", "id", "messages"),
        *("name", "open_steps", "size", "started", "status", "summary"),
    )

    def __init__(self, run: str, data: bytes, events: int, live: bool) -> None:
        record = read_run(data, live)
        self.id, self.events, self.size = run, events, len(data)
        self.name, self.status, self.agent = record.name, record.status, record.agent
        self.messages, self.open_steps = record.messages, record.open_steps
        self.cut_off, self.summary = record.cut_off, record.summary
        self.started, self.ended = record.started_us / 1e6, record.moved_us / 1e6


def since_silence(turns: list[Turn], following: float, ttl: float | None) -> list[Turn]:
    """The turns after the last silence longer than `ttl`. `following` is when the next one began."""
    if ttl is not None:
        for index in reversed(range(len(turns))):
            if following - turns[index].ended > ttl:
                return turns[index + 1 :]
            following = turns[index].started
    return turns


class Session:
    def __init__(self, name: str, store: Store) -> None:
        self.name, self._store = name, store
        self.users = 0
        self.size = 0  # as the cache last counted it
        self.foreground: Execution | None = None
        self.speculation: Execution | None = None
        self.writes: dict[asyncio.Task[object], str] = {}  # in flight, with their runs
        self.window: int | None = None  # learnt from a context overflow
        self.summarising = False
        self._waiting: list[Execution] = []
        self._lock = asyncio.Lock()
        self.forget()

    def forget(self) -> None:
        self.turns: dict[str, Turn] = {}  # in order of position
        self.position = self.bytes = self._version = 0
        self.first: str | None = None  # another id in its place means that the session was erased
        self.prompt = b""  # the one that this process last recorded in full
        self._expiring: dict[str, float] = {}  # when a run's next approval lapses, which changes its messages
        self._elsewhere: set[str] = set()  # runs that another live owner holds

    def join(self, journal: Journal, *, steal: bool) -> None:
        self.position += 1
        journal.join(self.position, steal)
        self._put(Turn(journal.id, b"", journal.events, True))

    def update(self, journal: Journal) -> None:
        if journal.id in self.turns:
            self._put(Turn(journal.id, journal.data(), journal.events, journal.id in self.writes.values()))

    def before(self, run: str, ttl: float | None) -> list[Turn]:
        """The turns before a run, back to the last silence longer than `ttl`."""
        turns, following = list(self.turns.values()), time()
        while run in self.turns and (last := turns.pop()).id != run:
            following = last.started
        return since_silence(turns, following, ttl)

    async def enter(self, run: "Execution", on_busy: OnBusy, *, resuming: str | None = None) -> None:
        """Make `run` the foreground run, with the turns before it up to date. `leave` must follow."""
        if self.foreground is not None or self._waiting:
            self._refuse(on_busy)
            if on_busy == "interrupt":
                # Those that wait still take their turn, so that their messages stay in history.
                for other in self._waiting:
                    other.interrupted = True
                if self.foreground is not None:
                    self.foreground.interrupt()
        self._waiting.append(run)
        try:
            await self._lock.acquire()
        finally:
            self._waiting.remove(run)
        self.foreground = run
        await self._catch_up(on_busy, resuming)

    def leave(self, run: "Execution") -> None:
        if self.speculation is run:
            self.speculation = None
        if self.foreground is run:
            self.foreground = None
            self._lock.release()

    async def preview(self, on_busy: OnBusy) -> None:
        """Bring the turns up to date for a speculative run, which disturbs nothing."""
        if self.foreground is not None and on_busy != "interrupt":
            self._refuse(on_busy)
            async with self._lock:
                pass
        await self._catch_up(on_busy)
        if self.foreground is not None and self.foreground.opened:
            self.update(self.foreground.journal)

    def discard_speculation(self) -> None:
        if self.speculation is not None and not self.speculation.committed:
            self.speculation.stop(
                "terminated", Cancelled("a newer run in the session replaced this speculation")
            )
        self.speculation = None

    def _refuse(self, on_busy: OnBusy) -> None:
        if on_busy == "reject":
            raise SessionBusy('the session is busy with another message: wait, or pass on_busy="queue"')

    async def _catch_up(self, on_busy: OnBusy, resuming: str | None = None) -> None:
        await self.sync()
        while self._elsewhere and on_busy != "interrupt":
            # A run that is being resumed twice is a conflict, not something to wait for.
            if not any(self.turns[run].status in EXECUTING for run in self._elsewhere if run != resuming):
                break
            self._refuse(on_busy)
            await asyncio.sleep(POLL_SECONDS)
            await self.sync()
        if self.writes or self._elsewhere:
            await self._grace()

    async def _grace(self) -> None:
        """Give writes that have started a moment to finish, so that the turn sees their real outcome."""
        deadline = monotonic() + GRACE_SECONDS
        if self.writes:
            await asyncio.wait(self.writes, timeout=GRACE_SECONDS)
        while monotonic() < deadline and any(
            step.state == "started" for run in self._elsewhere for step in self.turns[run].open_steps
        ):
            await asyncio.sleep(POLL_SECONDS)
            await self.sync()

    async def sync(self) -> None:
        first, version, changed = await self._store.session(self.name, self._version)
        if self.first is not None and first != self.first:
            self.forget()
            first, version, changed = await self._store.session(self.name, 0)
        turns = self.turns
        stale = {
            info.id: info for info in changed if info.id not in turns or turns[info.id].events < info.events
        }
        lapsed = {run for run, expires in self._expiring.items() if expires < time()}
        for run in (self._elsewhere | lapsed) - stale.keys():
            info = await self._store.find(run)
            if info is not None and not info.live:
                stale[run] = info
        if stale:
            for info, data in zip(stale.values(), await self._store.read(list(stale)), strict=True):
                self._put(Turn(info.id, data, info.events, info.live))
                self.position = max(self.position, info.position or 0)
                (self._elsewhere.add if info.live else self._elsewhere.discard)(info.id)
        self.first, self._version = first, version

    def _put(self, turn: Turn) -> None:
        old = self.turns.get(turn.id)
        self.bytes += turn.size - (old.size if old else 0)
        self.turns[turn.id] = turn
        self._expiring.pop(turn.id, None)
        if turn.open_steps:
            times = [step.expires_us / 1e6 for step in turn.open_steps if step.expires_us]
            self._expiring[turn.id] = min((each for each in times if each > time()), default=inf)


class Sessions(OrderedDict[str | None, Session]):
    """The sessions in use, and the idle ones used last."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self._bytes = 0

    def take(self, name: str) -> Session:
        session = self.get(name) or self.setdefault(name, Session(name, self._store))
        session.users += 1
        self.move_to_end(name)
        return session

    def give_back(self, session: Session) -> None:
        session.users -= 1
        self._bytes += session.bytes - session.size
        session.size = session.bytes
        # A session in use goes to the back, so that the search for an idle one stays short.
        for _ in range(min(len(self) - 1, 8)):
            if len(self) <= MAX_CACHED_SESSIONS and self._bytes <= MAX_CACHED_BYTES:
                break
            name, oldest = next(iter(self.items()))
            if oldest.users or oldest.writes:
                self.move_to_end(name)
            else:
                self._bytes -= self.pop(name).size
