"""Whether a response gives the reference answer, by `math-verify`."""

import re
import threading
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from hf_optim._extras import require
from hf_optim.scoring._reasoning import split_reasoning

RIGHT, WRONG, NO_ANSWER, NO_REFERENCE = "right", "wrong", "no answer", "no reference"
_WORDS = re.compile(r"[A-Za-z][A-Za-z ]{2,}\.?|#?[Nn]/[Aa]")
# Such as "about 12", which would be read as a product of letters.
_PROSE = re.compile(r"(?!(sin|cos|tan|cot|sec|csc|log|exp|sqrt|arc))[A-Za-z]{3,} [A-Za-z\d].*", re.DOTALL)
_POINTED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}((\.\d{3}){2,}|(\.\d{3})+(?=,\d+$))(,\d+)?")
_HALF_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_UNIT = re.compile(r"^([-$\d.,]+) [A-Za-z]{3}[A-Za-z ]*\.?$")
_HASHES = re.compile(r"^\s*####\s*(\S.*)", re.MULTILINE)
_BOX = "\\boxed"
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:[ \u00a0\u2009\u202f]|\\,)\d{3})+(?!\d)")
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))")
_CENTS, _ONE_POINT = re.compile(r"-?[\d.]+,\d\d?"), re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def math_verify() -> Any:
    return require("math_verify", extra="math", purpose="Checking answers")


def verdict(completion: str, reference: Any, is_truncated: bool = False) -> str:
    """Only what follows the reasoning counts; in a response that was cut off, only an answer marked as one."""
    expected = parse_reference(reference)
    if not expected:
        return NO_REFERENCE
    text = _joined_thousands(split_reasoning(completion)[1])
    if is_truncated and not is_marked(text.rpartition("\n")[0] if _BOX not in text else text):
        return NO_ANSWER
    given = _parse(text if _BOX in text else _after_hashes(text) or _conclusion(text))
    if not given:
        return NO_ANSWER
    return RIGHT if math_verify().verify(expected, given, timeout_seconds=_patience()) else WRONG


def is_marked(text: str) -> bool:
    return "}" in text.rpartition(_BOX)[2] if _BOX in text else _after_hashes(text) is not None


def without_ambiguous(references: Iterable[Any]) -> list[Any]:
    """None in place of one like "1.500" where another has a decimal comma, since it may be 1.5 or 1500."""
    references = list(references)
    texts = [reference.strip() if isinstance(reference, str) else "" for reference in references]
    if not any(map(_CENTS.fullmatch, texts)):
        return references
    return [None if _ONE_POINT.fullmatch(text) else given for text, given in zip(texts, references, strict=True)]


def parse_reference(reference: Any) -> list[Any]:
    """From a number, bare LaTeX, or a whole solution that marks its answer. Empty if there is none."""
    text = _joined_thousands(reference_text(reference).translate(_HALF_WIDTH))
    if _POINTED_THOUSANDS.fullmatch(text):
        text = text.replace(".", "").replace(",", ".")
    if not text or _WORDS.fullmatch(text):
        return []
    text = text if _BOX in text else _after_hashes(text) or _UNIT.sub(r"\1", text)
    is_delimited = _BOX in text or (text.startswith("$") and text.endswith("$"))
    if not is_delimited and _PROSE.fullmatch(text):
        return []
    parsed = _parse(text if is_delimited else f"{_BOX}{{{text}}}")
    if _DECIMAL_COMMA.fullmatch(text):  # a list of two, or a decimal: either reading is accepted
        parsed = [*parsed, *parse_reference(text.replace(",", "."))]
    return parsed if any(not isinstance(item, str) for item in parsed) else []


def reference_text(reference: Any) -> str:
    """A float is written without an exponent, whose `e` would be read as a symbol."""
    reference = reference.item() if hasattr(reference, "item") else reference
    if isinstance(reference, float):
        return f"{Decimal(repr(reference)):f}"
    return "" if reference is None else str(reference).strip()


def _joined_thousands(text: str) -> str:
    """`math-verify` would read "1 000" as a sum, or as its last part."""
    return _SPACED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)


def _after_hashes(text: str) -> str | None:
    """GSM8K's way to mark an answer, which must not be taken for Markdown headings."""
    found = [line.strip() for line in _HASHES.findall(text)]
    return found[0] if len(found) == 1 and re.fullmatch(r"[-+$\d.,/ ]*\d", found[0]) else None


def _conclusion(text: str) -> str:
    """Of an unmarked answer: the bold number of its last line, or else all of it, in which the last number counts."""
    text = text.replace("\\$", "")
    bold = [span for span in text.strip().rpartition("\n")[2].split("**")[1::2] if re.search(r"\d", span)]
    return bold[-1] if bold else text


@lru_cache(maxsize=1024)
def _parse(text: str) -> list[Any]:
    return math_verify().parse(text, parsing_timeout=_patience())


def _patience() -> int | None:
    """Its time limit uses signals, which only the main thread may."""
    return 5 if threading.current_thread() is threading.main_thread() else None
