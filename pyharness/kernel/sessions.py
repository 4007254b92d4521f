"""Sessions: one foreground run at a time, and a bounded cache of what their runs add to history.

The store is the truth. Each turn begins by asking it what has changed.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from itertools import compress
from math import inf
from time import monotonic, time
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from pyharness._core import Journal, RunInfo, RunRecord, read_run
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


def overtaken() -> Cancelled:
    return Cancelled("a newer run in the session replaced this speculation")


def since_silence(turns: list[RunRecord], following: float, ttl: float | None) -> list[RunRecord]:
    """The turns after the last silence longer than `ttl`. `following` is when the next one began."""
    if ttl is not None:
        for index in reversed(range(len(turns))):
            if following - turns[index].moved_us / 1e6 > ttl:
                return turns[index + 1 :]
            following = turns[index].started_us / 1e6
    return turns


class Session:
    def __init__(self, name: str, store: Store, owned: Mapping[str, Journal]) -> None:
        self.name, self._store, self._owned = name, store, owned
        self.users = 0
        self.size = 0  # as the cache last counted it
        self.speculation: Execution | None = None
        self.writes: dict[asyncio.Task[object], str] = {}  # in flight, with their runs
        self.window: int | None = None  # learnt from a context overflow
        self.summarising = False
        self._line: list[Execution] = []  # the foreground run, and those that wait behind it
        self._notes, self._noting = 0, asyncio.Lock()
        self.arriving = asyncio.Lock()  # keeps messages in order while a remote store looks their ids up
        self._waiters: dict[Execution | None, asyncio.Future[None]] = {}
        self.forget()

    def forget(self) -> None:
        self.turns: dict[str, RunRecord] = {}  # in order of position
        self.position = self.bytes = self._version = 0
        self.first: str | None = None  # another id in its place means that the session was erased
        self.prompt = b""  # the one that this process last recorded in full
        self._expiring: dict[str, float] = {}  # when a run's next approval lapses, which changes its messages
        self._elsewhere: set[str] = set()  # runs that another live owner holds

    def join(self, journal: Journal, *, steal: bool) -> None:
        self.position += 1
        journal.join(self.position, steal)
        self._put([read_run(b"", True, journal.id)])
        self.wake()

    def update(self, journal: Journal) -> None:
        """Take in what was added to a run. A later turn that is under way sees it in its next request."""
        if journal.id in self.turns:
            self._put([read_run(journal.data(), journal.id in self.writes.values(), journal.id)])
            for run in (*self._line[:1], self.speculation):
                if run is not None and run.turns and run.journal.id != journal.id:
                    run.turns = [self.turns.get(turn.id, turn) for turn in run.turns]
            self.wake()

    def before(self, run: str, ttl: float | None) -> list[RunRecord]:
        """The turns before a run, back to the last silence longer than `ttl`."""
        turns, following = list(self.turns.values()), time()
        while run in self.turns and (last := turns.pop()).id != run:
            following = last.started_us / 1e6
        return since_silence(turns, following, ttl)

    def line_up(self, run: "Execution", on_busy: OnBusy) -> None:
        if on_busy == "interrupt":
            for other in self._line:
                other.stop("terminated", Cancelled("a newer message interrupted the run"))
        self._line.append(run)
        self.wake(run)

    async def wait_for_turn(self, run: "Execution", on_busy: OnBusy, *, resuming: str | None = None) -> None:
        """Return when `run` may go ahead, with the turns before it up to date. `leave` must follow.

        A run that is stopped meanwhile still takes its turn, so that the user's words stay in history.
        Only one that would have to wait for a run at work is withdrawn, with a `CancelledError`.
        """
        grace = None
        while True:
            if not self._ahead_of(run, on_busy):
                await self.sync()
            ahead = self._ahead_of(run, on_busy)
            if run.ending and not run.committed and ahead:
                raise asyncio.CancelledError
            if any(other.ending is None for other in ahead) or self._busy_elsewhere(on_busy, resuming):
                if on_busy == "reject":
                    raise SessionBusy(
                        'the session is busy with another message: wait, or pass on_busy="queue"'
                    )
                if run.ending:
                    raise asyncio.CancelledError
                if ahead and ahead[0].ending is None and ahead[0].waits_for(run):
                    raise UsageError(
                        "a step awaits a run that is queued behind it in its own session: use ctx.call()"
                    )
            elif not ahead:
                if run.ending:
                    return
                # A write that has started gets a moment to finish, so that the turn sees its real outcome.
                writing = not run.opened and (self.writes or self._writing_elsewhere())
                grace = grace or monotonic() + GRACE_SECONDS
                if not (self._notes or (writing and monotonic() < grace)):
                    break
            await self._wait(run, None if ahead else POLL_SECONDS)
        if not run.committed and self._line:
            self.update(self._line[0].journal)

    def leave(self, run: "Execution") -> None:
        if self.speculation is run:
            self.speculation = None
        if run in self._line:
            self._line.remove(run)
            self.wake()

    def discard_speculation(self) -> None:
        if self.speculation is not None and not self.speculation.committed:
            self.speculation.stop("terminated", overtaken())
        self.speculation = None

    @asynccontextmanager
    async def noting(self) -> AsyncIterator[None]:
        """Notes on the session's runs land in order, and before any turn that begins after them."""
        self._notes += 1
        try:
            async with self._noting:
                yield
        finally:
            self._notes -= 1
            self.wake()

    def wake(self, *also: "Execution") -> None:
        """Have the runs that might now go ahead look again."""
        for run in (*self._line[:1], self.speculation, *also) if self._waiters else ():
            if run in self._waiters and not self._waiters[run].done():
                self._waiters[run].set_result(None)

    async def _wait(self, run: "Execution", seconds: float | None) -> None:
        loop = run.host.loop
        timer = loop.call_later(seconds, self.wake, run) if seconds else None
        waiter = self._waiters[run] = loop.create_future()
        try:
            await waiter
        finally:
            del self._waiters[run]
            if timer is not None:
                timer.cancel()

    def _ahead_of(self, run: "Execution", on_busy: OnBusy) -> "list[Execution]":
        line = self._line
        if run.committed:
            return line[: line.index(run)]
        # A speculation that will interrupt runs beside the foreground run, once it can see its message.
        beside = on_busy == "interrupt" and len(line) == 1 and line[0].opened and not line[0].ending
        return [] if beside and line[0].journal.id in self.turns else line

    def _busy_elsewhere(self, on_busy: OnBusy, resuming: str | None) -> bool:
        # A run that is being resumed twice is a conflict, not something to wait for.
        others = (self.turns[run] for run in self._elsewhere if run != resuming)
        return on_busy != "interrupt" and any(turn.status in EXECUTING for turn in others)

    def _writing_elsewhere(self) -> bool:
        return any(step.state == "started" for run in self._elsewhere for step in self.turns[run].open_steps)

    async def sync(self) -> None:
        while True:
            turns, expected = self.turns, self.first
            first, version, changed = await self._store.session(self.name, self._version)
            if expected is not None and first != expected and self.turns is turns:
                self.forget()
            stale = {info.id: info for info in changed if not turns or self._is_news(info)}
            lapsed = {run for run, expires in self._expiring.items() if expires < time()}
            for run in (self._elsewhere | lapsed) - stale.keys():
                info = await self._store.find(run)
                if info is not None and not info.live:
                    stale[run] = info
            records = await self._store.read(list(stale)) if stale else []
            if self.turns is turns:  # or they were forgotten, and what has changed is not enough
                break
        if stale:
            self._load(stale, records)
        self.first, self._version = first or self.first, version

    def has_rival(self, position: int) -> bool:
        """Whether another process has taken this turn, or holds a run of the session."""
        return self.position >= position or bool(self._elsewhere)

    def _is_news(self, info: RunInfo) -> bool:
        known = self.turns.get(info.id)
        return known is None or (known.events < info.events and info.id not in self._owned)

    def _load(self, stale: dict[str, RunInfo], records: list[bytes]) -> None:
        live = [info.live for info in stale.values()]
        self._put(map(read_run, records, live, stale))
        self.position = max(self.position, *[info.position or 0 for info in stale.values()])
        self._elsewhere.difference_update(stale)
        self._elsewhere.update(run for run in compress(stale, live) if run not in self._owned)

    def _put(self, turns: Iterable[RunRecord]) -> None:
        for turn in turns:
            run = turn.id
            if (old := self.turns.get(run)) is not None:
                if old.events > turn.events:  # it was added to while the store was being read
                    continue
                self.bytes -= old.size
                self._expiring.pop(run, None)
            self.bytes += turn.size
            self.turns[run] = turn
            if turn.open_steps:
                times = [step.expires_us / 1e6 for step in turn.open_steps if step.expires_us]
                self._expiring[run] = min((each for each in times if each > time()), default=inf)


class Sessions(OrderedDict[str | None, Session]):
    """The sessions in use, and the idle ones used last."""

    def __init__(self, store: Store, owned: Mapping[str, Journal]) -> None:
        super().__init__()
        self._store, self._owned = store, owned
        self._bytes = 0

    def take(self, name: str) -> Session:
        session = self.get(name) or self.setdefault(name, Session(name, self._store, self._owned))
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
