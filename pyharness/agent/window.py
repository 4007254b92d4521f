"""Which messages a request keeps when they do not all fit.

The cut moves half a window at a time, so that requests share their beginning and a server's prompt
cache stays warm. It depends only on sizes, so every process makes the same one.
"""

from bisect import bisect_left
from itertools import accumulate

from pyharness._core import chat_request

BYTES_PER_TOKEN = 3  # fewer than most text has, as a window must not be overrun
WORTH_PACKING = 24  # messages
_USER, _TOOL, _ASSISTANT = b'{"role":"user"', b'{"role":"tool"', b'{"role":"assistant"'


def cut(earlier: list[bytes], rest: int, room: int, *, ahead: int = 0) -> int:
    """How many of the earlier messages to drop, so that they and `rest` bytes fit in `room` - `ahead`.

    Whole turns go, so no call loses its result.
    """
    excess = sum(map(len, earlier)) + rest + ahead - room
    if excess <= 0:
        return 0
    stride = max(room // 2, 1)
    start = bisect_left([0, *accumulate(map(len, earlier))], -(-excess // stride) * stride)
    return next((at for at in range(start, len(earlier)) if earlier[at].startswith(_USER)), len(earlier))


def shorten_turn(turn: list[bytes], room: int) -> list[bytes]:
    """The user's message and the latest rounds that fit, of which the last is always kept."""
    excess, stride = sum(map(len, turn)) - room, max(room // 2, 1)
    rounds = [at for at in range(1, len(turn)) if not turn[at].startswith((_TOOL, _USER))]
    if excess <= 0 or not rounds:
        return turn
    start = 1 + bisect_left([0, *accumulate(map(len, turn[1:]))], -(-excess // stride) * stride)
    return [turn[0], *turn[next((at for at in rounds if at >= start), rounds[-1]) :]]


def pack(earlier: list[bytes]) -> list[bytes]:
    """The same messages with most of them joined into one piece, which a request only has to copy.

    The piece lies between two of the assistant's messages, where no neighbour can be merged with it.
    """
    first = next((at for at, message in enumerate(earlier) if message.startswith(_ASSISTANT)), 0)
    last = next((at for at in reversed(range(len(earlier))) if earlier[at].startswith(_ASSISTANT)), 0)
    if last - first < WORTH_PACKING:
        return earlier
    piece = chat_request(b"", earlier[first:last], [])[len(b'{"messages":[') : -len(b"]}")]
    return [*earlier[:first], piece, *earlier[last:]]
