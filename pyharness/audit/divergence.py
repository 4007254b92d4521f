"""Where today's code parts from a record, with both sides."""

import json
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

_BEFORE, _SHOWN = 60, 300


@dataclass(frozen=True)
class Divergence:
    """`step` is a path, or "" for the run itself. As text, long sides are cut to where they differ."""

    run_id: str
    step: str
    what: str
    recorded: str
    current: str

    def __str__(self) -> str:
        pairs = enumerate(zip_longest(self.recorded, self.current))
        start = max(next((at for at, (was, now) in pairs if was != now), 0) - _BEFORE, 0)
        recorded, current = (
            ("…" if start else "") + side[start : start + _SHOWN] + ("…" if side[start + _SHOWN :] else "")
            for side in (self.recorded, self.current)
        )
        where = f" at {self.step}," if self.step else ""
        sides = f"  recorded: {recorded}\n  current:  {current}"
        return f"run {self.run_id} diverges{where} in its {self.what}\n{sides}"


def shown(value: Any) -> str:
    """One line, and the same for equal values."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def of_json(data: bytes | None) -> str:
    return shown(json.loads(data or b"null"))


def of_error(error: dict[str, Any]) -> str:
    return f"the error {error['kind']}: {shown(error['message'])}"
