"""Cut streamed English or French text into sentences for a speech synthesizer.

Each decision looks at whole words, or at the first character of the next one, so the sentences are the
same however the chunks fall. Only the space between sentences is dropped.
"""

import re
from collections.abc import AsyncIterable, AsyncIterator
from enum import Enum, auto

from pyharness.kernel.events import Flush, Text

_OPENERS = "\"'“‘«([*_"  # noqa: RUF001
_CLOSERS = "\"'”’»)]*_"  # noqa: RUF001

# Abbreviations that always lead into something.
_LEADING = (
    " Mr Mrs Ms Dr Prof Pr Rev Hon Gen Capt Lt Sgt Col Sen Gov Mt Messrs MM Mme Mmes Mlle Mlles Me Mgr Ste"
    " e.g E.g i.e I.e vs cf Cf c.-à-d c-à-d p.ex av bd boul "
)
# Abbreviations that can also end a sentence, and words that are sometimes abbreviations.
_TRAILING = (
    " etc inc ltd co corp bros jr sr cie a.m p.m approx appt apt ave blvd rd dept est ext tel fig vol no nos"
    " p pp art ref min max sec hr hrs mo yr oz lb lbs ft incl excl jan feb mar apr jun jul aug sep sept oct"
    " nov dec mon tue tues wed thu thur thurs fri sat sun janv févr fév avr juil déc lun mer jeu ven sam dim"
    " env ex tél réf chap éd hab apr j.-c "
)
# Capitalized words that go on with a time: "5 p.m. Monday", "9 a.m. EST".
_WHEN = r"[A-Z]{1,3}T|UTC|Eastern|Central|Mountain|Pacific|(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
# Words that open sentences and are nobody's name.
_OPENING = (
    " The This That These It I We You Your He She They There Then If Is Are Do Does Can Would Shall Should"
    " Please What How Let But And So Thanks Thank Il Elle Ils Je J Nous Vous Votre Vos Ce C Cela Cette Les Un"
    " Une Si Puis Mais Merci Est Voulez Souhaitez Ensuite "
)


class _Ends(Enum):
    """When the word just read is the last of its sentence."""

    NEVER = auto()
    NOW = auto()
    BEFORE_CAPITAL = auto()
    BEFORE_CAPITAL_WORD = auto()  # but not a day or a time zone
    BEFORE_OPENING_WORD = auto()


class SentenceChunker:
    """Feed it text as it arrives, and flush it at the end or before a pause."""

    def __init__(self) -> None:
        self._parts: list[str] = []  # the text that has not been released
        self._word_at: int | None = None  # where in it the unfinished word begins
        self._previous = ""  # the last whole word of the sentence
        self._ends = _Ends.NEVER
        self._quoting = False  # inside guillemets, where a space comes before the closing one
        self._item = 0  # the last number of a numbered list
        self._new_line = True

    def feed(self, text: str) -> list[str]:
        """The sentences that this text completes."""
        sentences: list[str] = []
        for piece in re.findall(r"\s+|\S+", text):
            if piece.isspace():
                sentences += self._end_word()
                if "\n" in piece:
                    sentences += self.flush()
            elif self._word_at is None:
                if self._ends is _Ends.BEFORE_CAPITAL and (piece[0].isupper() or piece[0] in '«“"'):
                    sentences += self._release(len(self._parts))
                self._word_at = len(self._parts)
            self._parts.append(piece)
        return sentences

    def flush(self) -> list[str]:
        """Whatever is left, complete or not."""
        sentences = self._end_word() + self._release(len(self._parts))
        self._quoting, self._new_line = False, True
        return sentences

    def _release(self, end: int) -> list[str]:
        sentence = "".join(self._parts[:end]).strip()
        del self._parts[:end]
        self._previous, self._ends = "", _Ends.NEVER
        return [sentence] if sentence else []

    def _end_word(self) -> list[str]:
        if self._word_at is None:
            return []
        word = "".join(self._parts[self._word_at :])
        sentences = self._release(self._word_at) if self._begins_sentence(word) else []
        if "«" in word or "»" in word:
            self._quoting = word.rfind("«") > word.rfind("»")
        if self._is_item(word):
            self._item, self._ends = int(word[:-1]), _Ends.NEVER
        else:
            self._ends = self._ending(word)
        self._word_at, self._previous, self._new_line = None, word, False
        return sentences + self._release(len(self._parts)) if self._ends is _Ends.NOW else sentences

    def _is_item(self, word: str) -> bool:
        if word[-1] != "." or not (len(word) <= 3 and word[:-1].isdecimal()):
            return False
        expected = int(word[:-1]) in (1, self._item + 1)
        return self._new_line or (expected and (not self._previous or self._previous[-1] in ":;"))

    def _begins_sentence(self, word: str) -> bool:
        if self._ends is _Ends.NEVER:
            return False
        if word == f"{self._item + 1}." and self._item:
            return True
        first = re.split(r"\W", word.lstrip(_OPENERS), maxsplit=1)[0]
        if self._ends is _Ends.BEFORE_OPENING_WORD:
            return f" {first} " in _OPENING and word != f"{first}."
        return word == "«" or (first[:1].isupper() and not re.fullmatch(_WHEN, first))

    def _ending(self, word: str) -> _Ends:
        bare = word.rstrip(_CLOSERS)
        if not bare:
            return _Ends.NEVER if self._ends is _Ends.NEVER else _Ends.BEFORE_CAPITAL
        if bare[-1] not in ".!?…":
            return _Ends.NEVER
        if bare != word.rstrip("*_") or bare.endswith(("..", "…")) or bare == ".":
            return _Ends.BEFORE_CAPITAL
        if bare[-1] == ".":
            stem = re.split("['’]", bare[:-1])[-1].lstrip(_OPENERS)  # noqa: RUF001
            amount = self._previous[-1:].isdigit()
            if f" {stem} " in _LEADING or (stem == "M" and not amount):
                return _Ends.NEVER
            if f" {stem.lower()} " in _TRAILING or re.fullmatch(r"[\d:]+[ap]\.m", stem):
                return _Ends.BEFORE_CAPITAL_WORD
            if stem in ("St", "Ph.D") or re.fullmatch(r"(?:[^\W\d]\.-?)*[^\W\d]|\w+-[A-Z]", stem):
                initial = stem[0].isupper() and not (amount and len(stem) == 1)
                if bare[-3:-2] not in ("'", "’") or initial:  # noqa: RUF001
                    return _Ends.BEFORE_OPENING_WORD if initial else _Ends.BEFORE_CAPITAL_WORD
        return _Ends.BEFORE_CAPITAL if self._quoting else _Ends.NOW


async def sentences(events: AsyncIterable[object]) -> AsyncIterator[str]:
    """The sentences of a run's text. What is pending comes out before a tool runs, and at the end."""
    chunker = SentenceChunker()
    async for event in events:
        if isinstance(event, Text | Flush):
            for sentence in chunker.feed(event.text) if isinstance(event, Text) else chunker.flush():
                yield sentence
    for sentence in chunker.flush():
        yield sentence
