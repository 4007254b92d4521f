"""Text from users, models and servers stays text on a terminal."""

import re

# Control characters, lone surrogates, and the marks that reorder what is displayed.
_UNSAFE = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def safe(text: str) -> str:
    """Shows control characters as escapes. Newlines and tabs are kept."""
    return re.sub(_UNSAFE, lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return safe(text).replace("\n", "\\n").replace("\t", "\\t")
