import random

import pytest

from pyharness.kernel.events import Flush, Text
from pyharness.voice import SentenceChunker, sentences

# A bar stands for the space between two sentences.
CASES = [
    "Hello there.|How are you?|Fine!|Really?!|Yes.",
    "It costs $1,234.56.|That is 3.5% more.|Pay 20.|Thanks.",
    "Dr. Smith and Mrs. Jones met J. K. Rowling on St. Mark's Place.|They left.",
    "Use plan B.|Then call the U.S. Embassy in the U.S.|It is open.",
    "Come at 5 p.m. on Jan. 3, or 9 a.m. Monday, or 10:30 a.m. EST.|Or at 6 p.m.|Bring ID.",
    "Bring pens, paper, etc. and a bag, e.g. This one.|Pens, etc.|Nothing else.",
    "See order No. 5 from Acme Inc. today.|No.|I can't.|It's John's.|ok.",
    "Go to https://example.com/a.b?c=1.|Write to first.last@example.com.|Done.",
    "Well... maybe not…|Wait...|Yes.",
    'He said "Stop."|"Why?" she asked.|(It was late.)|**Go.**|Now.',
    "1. Open it.|2. Close it.|How many?|42.|Good.",
    "Steps: 1. Open it.|2. Wait.|The total is: 7.|Bye.",
    "Cela fait 1 234,56 €.|Soit 1.234,56 euros, env. 3,5 % de plus.|D'accord\u202f?|Oui !",
    "M. Dupont et Mme. Durand, c.-à-d. Jean-P. Martin, arrivent à 14 h 30.|Ou à 15 h.|Merci.",
    "Voici : un, deux ; trois.|Il a dit : « Bonjour ! » puis il est parti.|« Non. »|Élise rit.",
    "« Viens.|Vite ! »|C'est au 12 av. Foch, cf. p. 4, le 3 janv. 2026.|À bientôt.",
    "J.-P. Martin a payé 5 M.|Il est parti.",
]


def chunked(pieces):
    chunker = SentenceChunker()
    return [sentence for piece in pieces for sentence in chunker.feed(piece)] + chunker.flush()


@pytest.mark.parametrize("case", CASES)
def test_sentences_are_right_wherever_the_text_is_cut(case):
    text = case.replace("|", " ")
    assert chunked(text) == case.split("|")
    for cut in range(len(text)):
        assert chunked([text[:cut], text[cut:]]) == case.split("|")


def test_a_line_ends_a_sentence():
    assert chunked(["Steps:\r\n\r\n7. Open it\n8. Close it\n"]) == ["Steps:", "7. Open it", "8. Close it"]


def test_a_sentence_is_released_as_soon_as_it_is_certain():
    feed = SentenceChunker().feed
    assert feed("It is 19.") == feed("99.") == []
    assert feed(" ") == ["It is 19.99."]
    assert feed("Well... ") == []
    assert feed("Y") == ["Well..."]


def test_any_text_is_kept_whole_and_cut_the_same_way():
    words = [*" ".join(CASES).replace("|", " ").split(), *".!«»\"'\n", "²."]
    chance = random.Random(1)
    for _ in range(1000):
        text = "".join(word + chance.choice(["", " ", " ", "  "]) for word in chance.choices(words, k=12))
        assert chunked(text) == chunked([text])
        assert "".join("".join(chunked(text)).split()) == "".join(text.split())


@pytest.mark.parametrize("unit", ["a", "a ", ".", "A.", " ", "Mr. "])
def test_a_long_text_with_no_end_is_one_sentence(unit):
    assert chunked([unit] * 50_000 + ["x."]) == [(unit * 50_000 + "x.").strip()]


async def test_a_run_is_spoken_before_its_tool_and_at_its_end():
    spoken = []

    async def events():
        yield Text("Sure. Let me ")
        yield Text("check")
        yield Flush()
        assert spoken == ["Sure.", "Let me check"]
        yield object()
        yield Text(" It shipped.")

    async for sentence in sentences(events()):
        spoken.append(sentence)
    assert spoken == ["Sure.", "Let me check", "It shipped."]
