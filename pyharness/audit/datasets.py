"""Recorded runs as the cases of an evaluation: what each was given, and what it answered."""

import json

from pyharness._core import read_run
from pyharness.audit.files import StrPath, create, line_of
from pyharness.audit.sources import Source, is_aside, reading
from pyharness.audit.travel import history_of, states_in
from pyharness.errors import UsageError


async def export_dataset(
    source: Source, path: StrPath, *, name: str | None = None, session: str | None = None
) -> int:
    """Write a line for each run that gave an answer, oldest first, to a new file. Returns how many."""
    cases = 0
    async with reading(source) as store:
        with create(path) as file:
            for info in reversed(await store.runs(statuses=["completed"], session=session)):
                if name not in (None, info.name) or is_aside(info):
                    continue
                [data] = await store.read([info.id])
                record = read_run(data)
                opening, ending = json.loads(record.opening or b"{}"), json.loads(record.ending or b"{}")
                if "output" not in ending or (opening["kind"], ending["output"]) == ("agent", None):
                    continue  # erased, escalated or overtaken
                expected = states_in(data).get("") if ending["output"] is None else ending["output"]
                case = {"id": info.alias or info.id, "input": opening["input"], "expected": expected}
                history = await history_of(store, info, data)
                file.write(line_of(case | ({"history": history} if history else {})))
                cases += 1
            if not cases:
                raise UsageError("no completed run matches: `pyharness runs` lists names and sessions")
    return cases
