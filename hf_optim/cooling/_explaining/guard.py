"""Lets a sentence through only if every number in it is a fact."""

import re
from collections.abc import Iterable
from decimal import Decimal

# A number, with its unit or with what it names: (47.2, "°C"), (2, "cabinet").
Number = tuple[Decimal, str]

_UNITS = {
    "°C": r"° ?C(?:elsius)?|C|degrees? (?:Celsius|C)|degrees?(?! ?(?i:f\b|fahrenheit|k\b|kelvin))",
    "K": r"K|[Kk]elvins?",
    "kW": r"k[Ww]|KW|kilowatts?(?![- ]hour)",
    "psi": r"psi|PSI",
    "%": r"%|per ?cent",
    "minutes": r"minutes?|min",
}
_NUMBER = re.compile(
    r"(?:\b(?P<names>(?i:cabinet|group|tower|step)) )?"
    r"(?P<sign>[-−\u2013—] ?)?(?<![\w.,/^])(?P<digits>[0-9]+(?:\.[0-9]+)?)"
    rf"(?: ?(?P<unit>{'|'.join(_UNITS.values())}))?(?![\w%°^/]|[.,][0-9])"
)
_STEMS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen|"
    "(?:twen|thir|for|four|fif|six|seven|eigh|nine)t(?:y|ie)|hundred|thousand|[a-z]+illion|dozen|"
    "first|second|third|fifth|eighth|ninth|twelfth|half|halves|quarter"
)
_NUMBER_WORD = re.compile(
    rf"(?:sub)?(?:{_STEMS})+(?:th)?(?:s|es|fold|ish|ly)?|"
    "(?:halv|doubl|tripl|trebl|(?:quadr|quint|sext|oct)upl)(?:e[ds]?|ing|y)|"
    "once|twice|thrice|single|couple|pairs?|dual|trio|nil|n[ao]ught|minus|negative|squared|cubed|"
    "fortnights?|decades?|century|centuries",
    re.IGNORECASE,
)
_ONE_UNIT = re.compile(r"\ban? (?:degree|kelvin|\w*watt|per ?cent|minute|hour|day|week|month|year)\b", re.IGNORECASE)
# No fact is in these units.
_OTHER_UNIT = re.compile(r"fahrenheit|° ?F|\bhours?\b|\b[kMG]?Wh\b|\bMW\b", re.IGNORECASE)
# In "by step 200 blades had failed", the number that names a step has become a count.
_NAME_AS_COUNT = re.compile(
    r"\b(?:cabinet|group|tower|step) [0-9]+ (?!(?:is|was|has|had|at|in|of|on|and|or|with|the|to|for|as|by)\b)[\w°%]",
    re.IGNORECASE,
)
_ROMAN = re.compile(r"(?=..)M*(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:I[XV]|V?I{0,3})|[VX]|i{2,3}|i[vx]|[vx]+i+")
# Other scripts have their own digits and number words, and invisible characters can split ours.
_READABLE = re.compile(r"[ -~°−\u2013—\u2018\u2019]*")
_HEADING = re.compile(r"^[A-Za-z ]*:\s*$")
_LIST_MARK = re.compile(r"^\s*(?:[0-9]{1,2}[.)]|[-•#]+)(?:\s+|$)")


def sentences(text: str) -> list[str]:
    """As they would be shown: without headings, list marks, emphasis or quotes."""
    lines = (_HEADING.sub("", _LIST_MARK.sub("", line)) for line in re.sub('[*`"“”]', "", text).splitlines())
    parts = (part for line in lines for part in re.split(r"(?<=[.!?]) ", " ".join(line.split())))
    return [part for part in parts if any(map(str.isalnum, part))]


def numbers_in(texts: Iterable[str]) -> set[Number]:
    return {_read(match) for text in texts for match in _NUMBER.finditer(text)}


def is_grounded(sentence: str, known: set[Number]) -> bool:
    """Whether each number is written in digits, and is a known one with the same unit. No number in words passes."""
    rest = _NUMBER.sub(" ", sentence)
    if not _READABLE.fullmatch(sentence) or re.search("[0-9]", rest) or _ONE_UNIT.search(rest):
        return False
    # A closing dash would become the sign of the next sentence's number.
    if _OTHER_UNIT.search(sentence) or _NAME_AS_COUNT.search(sentence) or sentence.endswith(tuple("-−\u2013—")):
        return False
    if any(_NUMBER_WORD.fullmatch(word) or _ROMAN.fullmatch(word) for word in re.findall("[A-Za-z]+", rest)):
        return False
    return numbers_in([sentence]) <= known


def _read(match: re.Match[str]) -> Number:
    value = Decimal(match["digits"])
    if match["unit"]:
        kind = next(unit for unit, spellings in _UNITS.items() if re.fullmatch(spellings, match["unit"]))
    else:
        kind = (match["names"] or "").lower()
    return value.copy_negate() if match["sign"] else value, kind
