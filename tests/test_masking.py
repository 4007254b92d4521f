import random

import pytest

from pyharness.voice import mask_personal_data

PERSONAL = {
    "[email]": ["user@example.com", "o'name.x+tag@mail.example.co.uk", "prénom@exemple.fr"],
    "[card]": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "5555-5555-5555-4444",
        "3782 822463 10005",
        " ".join("4111111111111111"),
    ],
    "[iban]": ["FR14 2004 1010 0505 0001 3M02 606", "DE89370400440532013000", "gb82 west 1234 5698 7654 32"],
    "[ssn]": ["078-05-1120", "078 05 1120"],
    "[nir]": ["2 69 05 49 588 157 80", "269054958815780", "1 85 05 2A 123 456 33"],
    "[phone]": [
        "+33 6 39 98 12 34",
        "+33 (0)1 99 00 12 34",
        "+14155550132",
        "+1 (415) 555-0132",
        "(415) 555-0132",
        "415-555-0132",
        "1-800-555-0132",
        "06 39 98 12 34",
        "01.99.00.12.34",
        "06\u00a039\u00a098\u00a012\u00a034",
        "0639981234",
        "020 7946 0958",
        "07700 900123",
    ],
}
HARMLESS = [
    "Order 1042, #4111111111111111, ORD-4111111111111111, 112-4567890-1234567 and 4155550132",
    "4111111111111112 and DE89370400440532013001 fail their checks",
    "$1,234,567.89, 1 234 567,89 €, +12 345 678,00 €, +1 250 000 EUR and 0.4111111111111111",
    "2026-03-01, 01/03/2026, 01.03.2026 10:30, 2026-03-01T10:30:00+01:00 and 1767225600000",
    "192.168.100.200, v1.2.3, 550e8400-e29b-41d4-a716-446655440000, 3@4.50 and @handle",
    "Flight BA12 leaves at ten from gate 4 in 2026",
]


@pytest.mark.parametrize(("placeholder", "data"), [(p, d) for p, all_ in PERSONAL.items() for d in all_])
@pytest.mark.parametrize("around", ["{}", "It is {}.", '["{}"]', "({}) and more", "{0},{0}", "{0}\n{0}"])
def test_personal_data_becomes_a_placeholder(placeholder, data, around):
    assert mask_personal_data(around.format(data)) == around.format(placeholder)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("4111 1111 1111 1111 123 12/27", "[card] 123 12/27"),
        ("in 2026 4111 1111 1111 1111", "in 2026 [card]"),
        ("BE68 5390 0754 7034 is mine", "[iban] is mine"),
        ("my phone number is 4155550132", "my phone number is [phone]"),
        ('{"phone": "4155550132", "ssn": "078051120"}', '{"phone": "[phone]", "ssn": "[ssn]"}'),
    ],
)
def test_the_words_around_are_kept(text, masked):
    assert mask_personal_data(text) == masked


@pytest.mark.parametrize("text", HARMLESS)
def test_ids_amounts_and_dates_get_through(text):
    assert mask_personal_data(text) == text


def test_masking_twice_changes_nothing():
    pieces = [data for all_ in PERSONAL.values() for data in all_] + list(" ,.-+@1a(") * 4 + ["phone "]
    choose = random.Random(1).choices
    for _ in range(3000):
        masked = mask_personal_data("".join(choose(pieces, k=5)))
        assert mask_personal_data(masked) == masked


@pytest.mark.parametrize("unit", ["1", "1 ", "a.", "a@", "+1", "AB12 ", "phone ", "a-"])
def test_long_near_misses_finish(unit):
    text = unit * (50_000 // len(unit))
    assert mask_personal_data(f"{text}\nuser@example.com 078-05-1120").endswith("\n[email] [ssn]")
