"""Labels, numbers and lists, as people type them."""

import ast
import json
import math
import re
import warnings
from decimal import Decimal
from typing import Any

from hf_optim.data._errors import RowError, brief
from hf_optim.data._limits import ROW_TOO_DEEP, check_nesting

_GOOD = ("true", "t", "yes", "y", "good", "up", "positive", "desirable", "👍", "wahr", "vrai", "verdadero")
_BAD = ("false", "f", "no", "n", "bad", "down", "negative", "undesirable", "👎", "falsch", "faux", "falso")
LABEL_WORDS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)

# The minus sign, full-width marks and no-break spaces. `float` itself reads the digits of every script.
_PLAIN_FORMS = str.maketrans("\u2212\uff0d\uff0e\uff0c\u00a0\u202f", "--.,  ")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_CLEARLY_THOUSANDS = re.compile(r"[+-]?\d{1,3}((,\d{3})+\.\d+|(\.\d{3})+,\d+|( \d{3})+([.,]\d+)?)")
_COMMA_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_TOKEN = re.compile(r"""(\s*+)('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|,\s*+dtype=[^)]*|[\w.+-]+|\S)""")


def to_number(value: Any, column: str, *, decimal_comma: bool = False) -> float:
    """A finite float. Unless `decimal_comma` says that commas are decimal marks, "1,234" is refused."""
    number = math.nan
    if isinstance(value, str):
        text = value.translate(_PLAIN_FORMS).strip()
        if not decimal_comma and _COMMA_OR_THOUSANDS.fullmatch(text):
            raise RowError(
                f"`{column}` is {value!r}, which may mean {text.replace(',', '.')} or {text.replace(',', '')}. "
                "Write it in one of those two ways."
            )
        if _CLEARLY_THOUSANDS.fullmatch(text):
            text = text.replace(next(mark for mark in text if mark in ",. "), "")
        if _NUMBER.fullmatch(text):
            number = float(text.replace(",", "."))
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = float(value)
    if not math.isfinite(number):
        raise RowError(f"`{column}` is {brief(value)}. Write a finite number, such as 0.5, without a unit.")
    return number


class LabelReader:
    """Reads the labels of one data set. Either 0 or -1 may mean bad, but beside -1, a 0 may mean neutral."""

    def __init__(self) -> None:
        self._bad_number: float | None = None

    def __call__(self, value: Any) -> bool:
        if isinstance(value, bool):
            return value
        if isinstance(value, str) and (word := value.strip().casefold()) in LABEL_WORDS:
            return LABEL_WORDS[word]
        try:
            number = to_number(value, "label")
        except RowError:
            number = math.nan
        if number == 1:
            return True
        if number not in (0, -1):
            raise RowError(
                f"`label` is {brief(value)}. Write true or false, yes or no, 1 or 0, or 1 or -1. If the column holds "
                "ratings, pass columns={'score': 'label'}."
            )
        if self._bad_number not in (None, number):
            raise RowError(
                "the labels hold both 0 and -1, so 0 may mean neutral or bad. Use one of them for bad, or read the "
                "labels as ratings with columns={'score': 'label'}."
            )
        self._bad_number = number
        return False


def parse_literal(text: str) -> Any:
    """A list or object written into a cell as JSON, or as Python or NumPy prints it. None for other text."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    try:
        value = json.loads(text)
    except RecursionError:
        raise RowError(ROW_TOO_DEEP) from None
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = json.loads(json.dumps(ast.literal_eval(_as_python(text))))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
    check_nesting(value)
    return value


def _as_python(text: str) -> str:
    """NumPy prints no commas between items, and a nested list as array([...], dtype=object)."""
    tokens: list[str] = []
    for space, token in _TOKEN.findall(text):
        if token.startswith(",") and token != ",":
            continue
        if tokens and tokens[-1] not in ("", *"[{(,:") and token not in "]}),:":
            if not space:
                raise SyntaxError("two values touch")
            tokens.append(",")
        tokens.append("" if token == "array" else token)
    return "".join(tokens)


def to_list(value: Any, column: str) -> list[Any]:
    items = parse_literal(value) if isinstance(value, str) else value
    if not isinstance(items, list):
        raise RowError(f"`{column}` is {brief(value)}. Write a list; in a table, write it as JSON.")
    return items


def scores_from_ranks(ranks: list[float]) -> list[float]:
    """Evenly spaced over the distinct ranks, from 1.0 for the lowest rank to 0.0 for the highest."""
    levels = {rank: level for level, rank in enumerate(sorted(set(ranks), reverse=True))}
    return [levels[rank] / (len(levels) - 1) if len(levels) > 1 else 1.0 for rank in ranks]
