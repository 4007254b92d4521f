"""The system message and the tool list: encoded once, and recorded only when they change."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

from pyharness._core import text_message
from pyharness.agent.toolbox import Toolbox
from pyharness.errors import UsageError
from pyharness.kernel.calling import caller
from pyharness.kernel.codec import encode
from pyharness.kernel.context import Context


class Rendered(NamedTuple):
    system: list[bytes]
    reference: bytes  # JSON members: the digest of the instructions and the tools' schemas
    in_full: bytes  # and with it, the instructions and the tools' names


class Prompt:
    def __init__(self, instructions: str | Callable[..., Any], guidance: str, toolbox: Toolbox) -> None:
        self._instructions, self._guidance, self._toolbox = instructions, guidance, toolbox
        self._tools_digest = sha256(toolbox.encoded).digest()
        self.fixed = None if callable(instructions) else self._render(instructions)

    async def render(self, ctx: Context) -> Rendered:
        text = self._instructions
        if callable(text):
            text = await caller(text, None)(ctx, ctx)
        return self._render(ctx.run.mask(text) if ctx.run.mask and isinstance(text, str) else text)

    def _render(self, instructions: object) -> Rendered:
        if not isinstance(instructions, str):
            raise UsageError(
                f"instructions must be text, or a function that returns it, not {instructions!r}"
            )
        text = "\n\n".join(filter(None, (instructions, self._guidance)))
        system = text_message("system", text)
        reference = b',"prompt":"%b"' % sha256(self._tools_digest + system).hexdigest()[:16].encode()
        in_full = b'%b,"instructions":%b,"tools":%b' % (
            reference,
            encode(text),
            encode([*self._toolbox.tools]),
        )
        return Rendered([system] if text else [], reference, in_full)
