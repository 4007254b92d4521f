"""HTML in which text stays text: all is escaped and shortened, except what `tag` itself has made."""

import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from hashlib import sha256
from html import escape
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="pyharness">'
MAX_TEXT = 1500
# Control characters, lone surrogates, and the marks that reorder what is displayed.
_UNSAFE = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


class Markup(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`name` may end in classes, as in "p.note". A child may be a list, or None for nothing."""
    name, _, classes = name.partition(".")
    attributes |= {"class": classes.replace(".", " ")} if classes else {}
    given = "".join(f' {key.replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{given}>{_inside(children)}</{name}>")


def _inside(child: object) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_inside, child))
    if isinstance(child, Markup) or child is None:
        return child or ""
    text = str(child)
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}… ({len(text) - MAX_TEXT:,} more characters)"
    return escape(re.sub(_UNSAFE, lambda found: ascii(found[0])[1:-1], text))


def ends(items: Sequence[T], limit: int) -> list[T | int]:
    """The first and the last items, and between them how many are left out."""
    if len(items) <= limit:
        return list(items)
    return [*items[: limit // 2], len(items) - limit, *items[-limit // 2 :]]


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup | None:
    """A heading that begins with ">" has its column set to the right."""
    sides = [".right" if head.startswith(">") else "" for head in heads]
    body = [tag("tr", [tag(f"td{s}", cell) for s, cell in zip(sides, row, strict=True)]) for row in rows]
    head = tag("tr", [tag(f"th{side}", head.lstrip(">")) for side, head in zip(sides, heads, strict=True)])
    return tag("table", head, body) if body else None


def panel(title: str, *content: object) -> Markup | None:
    return tag("section", tag("h2", title), content) if any(content) else None


def tone(status: str) -> str:
    if status in ("completed", "finished", "happened", "approve", "approved"):
        return "good"
    if status in ("failed", "terminated", "unknown", "crashed", "rejected", "reject"):
        return "bad"
    return "idle" if status in ("skipped", "erased", "not run") else "open"


def badge(status: str) -> Markup:
    return tag(f"span.badge.{tone(status)}", status.replace("_", " "))


def duration(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.0f} µs"
    if microseconds < 1e6:
        return f"{microseconds / 1000:.{1 if microseconds < 1e5 else 0}f} ms"
    return f"{microseconds / 1e6:.2f} s" if microseconds < 1.2e8 else f"{microseconds / 6e7:,.0f} min"


def document(title: str, *body: object, reloads: bool = False) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    digest = b64encode(sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return (
        f'{OPENING}<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width">'
        + ('<meta http-equiv="refresh" content="2">' if reloads else "")
        + f"{tag('title', title)}<style>{style}</style>{tag('body', body)}</html>\n"
    )
