"""Column names and cell values, as people type them."""

import ast
import json
import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from hf_optim.data.errors import ROW_TOO_DEEP, MissingColumnError, Row, RowError, brief, check_nesting

Columns = Mapping[str, str | None]

PAIR = ("chosen", "rejected", "chosen_pivot")
STANDARD = ("prompt", *PAIR, "completion", "label", "completions", "scores", "weight")
TEMPLATE = ("tools", "functions", "chat_template_kwargs")
CONVERSATION = ("messages", "conversations", "conversation")
LABEL = ("label", "kto_tag", "tag")
# Each is read only where the standard column is absent.
SYNONYMS = {
    "prompt": ("question", "instruction", "query"),
    "chosen": ("preferred_output", "chosen_response"),
    "rejected": ("non_preferred_output", "rejected_response"),
    "completion": ("output", "response", "answer"),
    "completions": ("outputs", "responses"),
    "label": LABEL[1:],
}
SET_ASIDE = "original_"
# Columns that exist only to be turned into standard ones.
CONTEXT = ("system", "system_prompt", "history", "context", "input")
CONVERTED = frozenset({"score", "rank", "ranks", *CONTEXT, *CONVERSATION}.union(*SYNONYMS.values()))
KNOWN = CONVERTED.union(STANDARD, TEMPLATE)
# One of two answers, and the ways to say which is better. Beside other feedback, these are ordinary columns.
ANSWER = re.compile(r"(response|answer|completion|output|reply|summary|conversation|messages|human_ref)_?([abc0-3])")
VERDICTS = ("winner", "a_wins", "b_wins", "winner_1_or_2", "margin_a", "margin_b")
_MEANINGS = KNOWN.union(VERDICTS, ("response_a", "response_b", "score_a", "score_b"))

_GOOD = ("true", "t", "yes", "y", "good", "up", "positive", "desirable", "👍", "wahr", "vrai", "verdadero")
_BAD = ("false", "f", "no", "n", "bad", "down", "negative", "undesirable", "👎", "falsch", "faux", "falso")
LABEL_WORDS = dict.fromkeys(_GOOD, True) | dict.fromkeys(_BAD, False)

# The minus sign, full-width marks and no-break spaces. `float` itself reads the digits of every script.
_PLAIN_FORMS = str.maketrans("\u2212\uff0d\uff0e\uff0c\u00a0\u202f", "--.,  ")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_CLEARLY_THOUSANDS = re.compile(r"[+-]?\d{1,3}((,\d{3})+\.\d+|(\.\d{3})+,\d+|( \d{3})+([.,]\d+)?)")
_COMMA_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_TOKEN = re.compile(r"""(\s*+)('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|,\s*+dtype=[^)]*|[\w.+-]+|\S)""")


# Column names


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


class ColumnNames:
    """Gives columns our names: by the user's mapping first, then ignoring case and spaces."""

    def __init__(self, columns: Columns | None) -> None:
        self.columns = dict(columns or {})
        self._mapped = {plain(ours) for ours in self.columns}
        self.paths = {ours: theirs for ours, theirs in self.columns.items() if theirs and "." in theirs}
        self._renamings: dict[tuple[str, ...], list[str]] = {}

    def check(self, found: Collection[str], source: str) -> None:
        """Refuse a mapping that names a column the data lacks, or a meaning that we do not have."""
        spellings = {plain(name) for name in found}
        wanted = [theirs for theirs in self.columns.values() if theirs is not None]
        missing = [name for name in wanted if spellings.isdisjoint((plain(name), plain(name.partition(".")[0])))]
        if missing and all(plain(ours) in spellings and theirs in _MEANINGS for ours, theirs in self.columns.items()):
            turned = {theirs: ours for ours, theirs in self.columns.items()}
            raise ValueError(f"`columns` is the other way round: it maps our name to yours. Pass columns={turned}.")
        if missing:
            raise MissingColumnError(source, missing, found)
        meant = [ours for ours, theirs in self.columns.items() if theirs is not None or plain(ours) not in spellings]
        if unknown := [ours for ours in meant if ours not in _MEANINGS and not is_score_column(ours)]:
            raise ValueError(f"`columns` has the unknown keys {unknown}. Choose from {sorted(_MEANINGS)}.")
        if len(set(wanted)) < len(wanted):
            raise ValueError(f"`columns` gives one column two meanings: {self.columns}. Name each column once.")

    def count_known(self, found: Iterable[str]) -> int:
        """How many of these cells could be the name of a column that we read."""
        mapped = (plain(name.partition(".")[0]) for pair in self.columns.items() for name in pair if name)
        known = _MEANINGS.union(["summaries"], mapped, map(plain, self.paths.values()))
        return sum(name in known or bool(ANSWER.fullmatch(name)) for name in set(map(plain, found)))

    def resolve(self, found: Iterable[str]) -> list[str]:
        key = tuple(found)
        if key not in self._renamings:
            names = [self._resolve_one(name, key) for name in key]
            if clashing := [theirs for theirs, ours in zip(key, names, strict=True) if names.count(ours) > 1]:
                raise RowError(f"the columns {clashing} have the same name. Rename or remove all but one.")
            self._renamings[key] = names
        return self._renamings[key]

    def rename(self, row: Row) -> Row:
        renamed = dict(zip(self.resolve(row), row.values(), strict=True))
        for ours, path in self.paths.items():
            if ours not in renamed:  # else a column has the dot in its name
                renamed[ours] = follow(row, path)
        return renamed

    def _resolve_one(self, name: str, found: tuple[str, ...]) -> str:
        for ours, theirs in self.columns.items():
            if theirs is not None and (name == theirs or (theirs not in found and plain(name) == plain(theirs))):
                return ours
        if plain(name) in self._mapped:
            return SET_ASIDE + name
        return plain(name) if plain(name) in KNOWN else name


def follow(row: Row, path: str) -> Any:
    """The value at a path such as "info.post". In a list, a number picks one item, and a key is read from each."""

    def step(value: Any, keys: list[str]) -> Any:
        if not keys or value is None:
            return value
        value, key = decoded(value), keys[0]
        if isinstance(value, list) and key.isdecimal():
            return step(value[int(key)] if int(key) < len(value) else None, keys[1:])
        if isinstance(value, list):
            return [step(item, keys) for item in value]
        if not isinstance(value, dict) or key not in value:
            holds = f"the keys {list(value)}" if isinstance(value, dict) else brief(value)
            raise RowError(
                f"`{path}` is not in the row: expected {key!r}, but found {holds}. Correct the row or `columns`."
            )
        return step(value[key], keys[1:])

    column, *keys = path.split(".")
    return step(row.get(spelled_in(column, row) or column), keys)


def spelled_in(name: str, found: Collection[str]) -> str | None:
    """`name` if it is there, or else the one column that differs from it in case or spaces alone."""
    alike = [name] if name in found else [other for other in found if plain(other) == plain(name)]
    return alike[0] if len(alike) == 1 else None


def mapping_within(columns: Columns, found: Collection[str]) -> Columns:
    """The part of one file's mapping that applies to another file, which has the columns `found`."""
    spellings = set(map(plain, found))
    return {ours: theirs for ours, theirs in columns.items() if plain((theirs or ours).partition(".")[0]) in spellings}


def unfinished_among(row: Row, sides: Sequence[str]) -> frozenset[int]:
    """Which of these columns hold a response that was cut off, by the row's list `unfinished`.

    Beside `completions`, that list has their places.
    """
    listed = row.get("unfinished") or ()
    places = [entry for entry in listed if isinstance(entry, int)]
    return frozenset([*places, *(index for index, side in enumerate(sides) if side in listed)])


def is_score_column(name: str) -> bool:
    """Numbers that trainers read beside a pair."""
    return name.endswith("_logps") or name in ("score_chosen", "score_rejected")


# Cell values


def to_number(value: Any, column: str, *, decimal_comma: bool = False) -> float:
    """A finite float. Unless `decimal_comma` says that commas are decimal marks, "1,234" is refused."""
    if type(value) in (int, float) and math.isfinite(value):
        return float(value)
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
    elif isinstance(value, (int, float, Decimal)) and not isinstance(value, bool):
        number = float(value)
    if not math.isfinite(number):
        raise RowError(f"`{column}` is {brief(value)}. Write a finite number, such as 0.5, without a unit.")
    return number


def to_label(value: Any, bad_numbers: set[float]) -> bool:
    """Either 0 or -1 may mean bad, but beside -1, a 0 may mean neutral. `bad_numbers` collects those of a data set."""
    if isinstance(value, bool):
        return value
    if (word := str(value).strip().casefold()) in LABEL_WORDS:
        return LABEL_WORDS[word]
    remedy = "If the column holds ratings, map it to 'score' in `columns`."
    try:
        number = to_number(value, "label")
    except RowError:
        number = math.nan
    if number not in (1, 0, -1):
        raise RowError(f"`label` is {brief(value)}. Write true or false, yes or no, 1 or 0, or 1 or -1. {remedy}")
    if number != 1:
        bad_numbers.add(number)
    if len(bad_numbers) > 1:
        raise RowError(f"the labels hold both 0 and -1, so 0 may mean neutral or bad. Use one for bad. {remedy}")
    return number == 1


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


def decoded(cell: Any) -> Any:
    """The list or object that a cell holds as text, and otherwise the cell."""
    value = parse_literal(cell) if isinstance(cell, str) else None
    return cell if value is None else value


def to_list(value: Any, column: str) -> list[Any]:
    if not isinstance(items := decoded(value), list):
        raise RowError(f"`{column}` is {brief(value)}. Write a list; in a table, write it as JSON.")
    return items


def scores_from_ranks(ranks: list[float]) -> list[float]:
    """Evenly spaced over the distinct ranks, from 1.0 for the lowest rank to 0.0 for the highest."""
    levels = {rank: level for level, rank in enumerate(sorted(set(ranks), reverse=True))}
    return [levels[rank] / (len(levels) - 1) if len(levels) > 1 else 1.0 for rank in ranks]
