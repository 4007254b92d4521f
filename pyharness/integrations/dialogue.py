"""What the voice adapters share. The host has its own transcript, and the session has the true history.

Only the caller's new words cross over. Every turn begins as a speculation, and words whose turn was
dropped go with the next one.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

from pyharness import Budget, Harness, Result, Run
from pyharness.harness import Target

Message = tuple[str, str]  # role and text


class Options(TypedDict):
    """As for `Harness.start`. `on_result` is given the result of each turn that was not dropped."""

    session: str
    user: NotRequired[str | None]
    deps: NotRequired[Any]
    budget: NotRequired[Budget | None]
    on_result: NotRequired[Callable[[Result], object] | None]


class Dialogue:
    def __init__(self, harness: Harness, agent: Target, options: Options) -> None:
        self._harness, self._agent, self.options = harness, agent, options
        self.answered: tuple[object, list[str]] = None, []  # where the last committed words stood, and they

    def start(self, messages: Sequence[Message]) -> "Reply | None":
        """Answer the end of the host's transcript, unless that has been answered."""
        start = next((at for at in range(len(messages), 0, -1) if messages[at - 1][0] == "assistant"), 0)
        place, new = (start, messages[start - 1] if start else None), [*messages[start:]]
        # A host may punctuate the words again after a speculation on them has been kept.
        words = ["".join(filter(str.isalnum, text)).casefold() for _, text in new]
        if self.answered == (place, words[: len(self.answered[1])]):
            del new[: len(self.answered[1])]
        # With no words from the caller, the host's last message is the prompt, as for a greeting.
        texts = [text for role, text in new if role == "user"] or [text for _, text in new[-1:]]
        if not (text := " ".join(texts).strip()):
            return None
        run = self._harness.start(
            self._agent,
            text,
            speculative=True,
            session=self.options["session"],
            user=self.options.get("user"),
            deps=self.options.get("deps"),
            budget=self.options.get("budget"),
        )
        return Reply(self, run, (place, words))


class Reply:
    def __init__(self, dialogue: Dialogue, run: Run, answers: tuple[object, list[str]]) -> None:
        self._dialogue, self.run, self._answers = dialogue, run, answers
        self.committed = self.cancelled = False

    def commit(self) -> None:
        if not (self.committed or self.cancelled):
            self.committed, self._dialogue.answered = True, self._answers
            self.run.commit()

    def cancel(self) -> None:
        self.cancelled = True
        self.run.cancel("the caller interrupted" if self.committed else "the speculation was dropped")

    async def finish(self) -> None:
        """Wait for the run's end, and pass its result on."""
        result, on_result = await self.run, self._dialogue.options.get("on_result")
        if self.committed and on_result is not None and inspect.isawaitable(outcome := on_result(result)):
            await outcome
