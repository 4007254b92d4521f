"""Replace personal data in text with placeholders.

A number is masked only if its layout or its check digits say what it is, so that order ids, amounts and
dates get through. Every pattern has a bounded length, which keeps the time linear.
"""

import re
from collections.abc import Callable

# Not the middle of a longer code or number.
_START = r"(?<![\w#])(?<!\w-)(?<!\d[./])"
_END = r"(?!\w|-\d)"
_SPACE = r"[ \u00a0\u202f]"
_GAP = r"[ \u00a0\u202f.-]"
_SHORTEST = 13  # of the numbers that have check digits

_EMAIL = r"(?<![\w%+])\w[\w.%+'-]{0,63}@(?:[\w-]{1,63}\.){1,8}[^\W\d_]{2,24}"
_IBAN = rf"(?i)(?<!\w)[a-z]{{2}}\d\d(?:{_GAP}?[a-z\d]){{11,30}}(?!\w)"
_NIR = rf"{_START}[1-478](?:{_GAP}?\d){{5}}[\dAB](?:{_GAP}?\d){{8}}{_END}"
_CARD = (
    rf"{_START}(?:\d{{13,19}}|\d{{4}}(?:{_GAP}\d{{4}}){{3}}(?:{_GAP}\d{{3}})?"
    rf"|\d{{4}}{_GAP}\d{{6}}{_GAP}\d{{4,5}}"
    # As a caller dictates it, in ones or in twos.
    rf"|(?<!\b\d{_GAP})\d(?:{_GAP}\d){{12,18}}|(?<!\b\d\d{_GAP})\d\d(?:{_GAP}\d\d){{7}}){_END}"
)
_ISSUED = r"4\d{12}(\d{3}){0,2}|(5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}|(35|6\d)\d{14,17}"
_SSN = rf"{_START}(?!000|666|9)\d{{3}}([ -])(?!00)\d\d\1(?!0000)\d{{4}}{_END}"
_NOT_MONEY = rf"(?![.,]\d\d?(?!{_GAP}?\d)|{_SPACE}?(?:[€$£%]|(?i:eur|usd|dollar)))"
# International, North American, French and British.
_PHONES = (
    rf"(?<![\w+])\+[1-9](?:{_GAP}?\(\d{{1,4}}\))?(?:\)?{_GAP}?\(?\d){{6,14}}(?!\w){_NOT_MONEY}",
    rf"{_START}(?:1{_GAP})?(?:\([2-9]\d\d\){_GAP}?|[2-9]\d\d{_GAP})\d{{3}}{_GAP}\d{{4}}{_END}",
    rf"{_START}(?:0[1-9]({_GAP})\d\d(?:\1\d\d){{3}}|0[67]\d{{8}}){_END}",
    rf"{_START}0(?:[1-9]\d{{1,2}}{_SPACE}\d{{3,4}}{_SPACE}\d{{4}}|[17]\d{{3}}{_SPACE}\d{{6}}){_END}",
)
# Bare digits could be any id, so these need a word before them that says what they are.
_LINK = r"\b(?:\W{1,3}(?:number|numéro|is|est|me|moi|at|on|au|le)\b){0,3}\W{1,4}"
_NAMED_SSN = rf"(?i)\b(?:ssn|social security){_LINK}(?P<data>\d{{9}}){_END}"
_NAMED_PHONE = (
    r"(?i)\b(?:(?:t[eé]l[eé])?phone|t[eé]l|mobile|cell|portable|fax|call me|r?appelez-moi)"
    rf"{_LINK}(?P<data>\d{{10,11}}){_END}"
)


def mask_personal_data(text: str) -> str:
    """Mask e-mail addresses, IBANs, French NIRs, payment cards, US SSNs and phone numbers.

    They become `[email]`, `[iban]`, `[nir]`, `[card]`, `[ssn]` and `[phone]`. Names and street
    addresses are not found.
    """
    # Where two items touch, masking one uncovers the edge of the other. The bound keeps the time linear.
    for _ in range(8):
        before, text = text, _mask_once(text)
        if text == before:
            break
    return text


def _mask_once(text: str) -> str:
    if "@" in text:
        text = _mask(text, _EMAIL, "[email]")
    if not re.search(rf"\d(?:\D{{0,2}}\d){{5}}|\d\d{_GAP}?[A-Za-z]", text):
        return text
    text = _mask(text, _IBAN, "[iban]", _is_iban)
    text = _mask(text, _NIR, "[nir]", _is_nir)
    text = _mask(text, _CARD, "[card]", _is_card)
    for pattern in (*_PHONES, _NAMED_PHONE):
        text = _mask(text, pattern, "[phone]")
    return _mask(_mask(text, _SSN, "[ssn]"), _NAMED_SSN, "[ssn]")


def _mask(text: str, pattern: str, placeholder: str, valid: Callable[[str], bool] | None = None) -> str:
    search, kept, done, at = re.compile(pattern).search, [], 0, 0
    while match := search(text, at):
        start, end = match.span("data" if "data" in match.re.groupindex else 0)
        if valid:
            # The match may have run on into what follows, such as a card's security code.
            groups = re.split(_GAP, match[0])
            while len(code := "".join(groups)) >= _SHORTEST and not valid(code.upper()):
                end -= len(groups.pop()) + 1
            if len(code) < _SHORTEST:
                at = start + 1
                continue
        kept += [text[done:start], placeholder]
        done = at = end
    return "".join(kept) + text[done:]


def _is_card(digits: str) -> bool:
    if not re.fullmatch(_ISSUED, digits):
        return False
    return sum(sum(divmod(int(digit) * (1 + i % 2), 10)) for i, digit in enumerate(digits[::-1])) % 10 == 0


def _is_iban(code: str) -> bool:
    # Account numbers are mostly digits, which tells them from a flight number and the words after it.
    if len(code) < 15 or not code.isascii() or not re.search(r"\d{5}", code):
        return False
    return int("".join(str(int(character, 36)) for character in code[4:] + code[:4])) % 97 == 1


def _is_nir(code: str) -> bool:
    digits = code.replace("2A", "19").replace("2B", "18")  # Corsica
    return len(code) == 15 and digits.isdecimal() and 97 - int(digits[:13]) % 97 == int(digits[13:])
