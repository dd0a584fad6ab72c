"""Reads JSON Lines and JSON lists, a row at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from hf_optim.data._columns import ColumnNames
from hf_optim.data._decoding import open_text
from hf_optim.data._errors import Place, Row, RowError, brief, error_at
from hf_optim.data._limits import MAX_NESTING, MAX_ROW_CHARACTERS, ROW_TOO_DEEP, ROW_TOO_LONG, check_nesting

_CHUNK = 1 << 18
# Files that were joined together have byte-order marks in the middle.
_SPACE = re.compile(r"[\s\ufeff]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_json(path: Path, names: ColumnNames, encoding: str) -> Iterator[tuple[Place, Row]]:
    unit = f"{path}, line"
    with open_text(path, encoding) as file:
        scanner = _Scanner(file)
        try:
            for line, value in scanner.values():
                if not isinstance(value, dict):
                    cause = f"the row is {brief(value)}. Write an object, such as " + '{"prompt": ...}.'
                    raise error_at((unit, line), cause)
                if (rows := _wrapped_rows(value, names)) is None:
                    yield (unit, line), value
                else:
                    yield from (((f"{unit} {line}, row", index), row) for index, row in enumerate(rows))
        except RowError as error:
            raise error_at((unit, scanner.line), error) from None


def _wrapped_rows(value: Row, names: ColumnNames) -> list[Row] | None:
    """The rows of an export such as {"version": 1, "data": [...]}, or of `DataFrame.to_json`."""
    first = next(iter(value.values()), None)
    if isinstance(first, dict) and first and all(map(str.isdigit, first)):
        is_frame = all(isinstance(column, dict) and column.keys() == first.keys() for column in value.values())
        return [{name: column[index] for name, column in value.items()} for index in first] if is_frame else None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(lists) != 1 or "role" in lists[0][0] or "from" in lists[0][0] or names.count_known(value):
        return None
    return lists[0] if all(isinstance(row, dict) for row in lists[0]) else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise RowError(f"an object repeats a key: {brief([key for key, _ in pairs])}. Keep one of each.")
    return row


def _integer(digits: str) -> int:
    if len(digits) > 20 or not -(2**63) <= int(digits) < 2**64:
        raise RowError(f"the number {brief(digits)} does not fit in 64 bits. Put it in quotes.")
    return int(digits)


class _Scanner:
    """Decodes values from a window of the file, so that a long list is never in memory at once."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file, self._text, self._at = file, "", 0
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=_integer).raw_decode

    def values(self) -> Iterator[tuple[int, Any]]:
        while character := self._peek():
            if character != "[":
                yield self.line, self._value()
                continue
            self._at += 1
            while self._peek() not in ("]", ""):
                yield self.line, self._value()
                if self._peek() != ",":
                    break
                self._at += 1
            if self._peek() != "]":
                raise RowError("expected a comma or the list's closing ]. Add it, or check that the file is complete.")
            self._at += 1

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                break
            except RecursionError:
                raise RowError(ROW_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                cut_by_window = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_by_window and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise RowError(ROW_TOO_LONG) from None
                if not (cut_by_window and self._read_more()):
                    near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
                    raise RowError(
                        f"the row that starts here is not valid JSON ({error.msg}) near {near!r}. Correct or remove it."
                    ) from None
        _check(value, self._text[self._at : end])
        self._advance(end)
        return value


def _check(value: Any, text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise RowError(ROW_TOO_LONG)
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    if _SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = error.object[error.start]
            raise RowError(f"the text holds {half!a}, half of a character that was cut in two. Remove it.") from None
