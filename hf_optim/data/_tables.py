"""Turns the cells under a header into rows. Cells are text unless their column says otherwise."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hf_optim.data._columns import CONVERTED, LABEL, STANDARD, ColumnNames, is_score_column
from hf_optim.data._errors import Place, Row, RowError, brief, error_at
from hf_optim.data._messages import is_message, is_role
from hf_optim.data._values import parse_literal, to_number

HEADER_SEARCH_ROWS = 100
_MAY_HOLD_MESSAGES = CONVERTED.union(STANDARD)
_MESSAGES_START = re.compile(
    r"""(?:\{\s*['"]messages['"]\s*:\s*)?(?:\[\s*\{\s*['"]content['"]\s*:\s*['"]"""
    r"""|\[?\s*\{\s*['"](?:role|from)['"]\s*:\s*['"](?:system|developer|user|assistant|human|gpt)['"])"""
)


def is_numeric(name: str) -> bool:
    return name in ("score", "rank", "weight") or is_score_column(name)


def is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def header_strength(cells: Sequence[str], names: ColumnNames) -> tuple[int, int]:
    """The first row with the highest value is the header: two known names settle it, else the most filled cells."""
    known, filled = names.count_known(cells), sum(bool(cell.strip()) for cell in cells)
    return (2, 0) if known >= 2 else (int(known and filled > 1), filled)


class Table:
    def __init__(self, place: Place, header: Sequence[str], names: ColumnNames, *, decimal_comma: bool = False) -> None:
        self._cells = list(header)
        self._header = [name.strip() or f"column_{index + 1}" for index, name in enumerate(header)]
        self._unnamed = {name for name, cell in zip(self._header, header, strict=True) if not cell.strip()}
        self._decimal_comma = decimal_comma
        self._decimal_mark: str | None = None
        try:
            self.meanings = names.resolve(self._header)
        except RowError as error:
            raise error_at(place, error) from None
        self._named_width = max((index + 1 for index, cell in enumerate(header) if cell.strip()), default=0)
        # Beside a verdict, an `output` such as "['a', 'b']" is the text of one answer.
        self._outputs_are_ranked = {*LABEL, "score", "rank", "chosen", "rejected", "rejected_response"}.isdisjoint(
            self.meanings
        )
        self._numeric = [is_numeric(name) for name in self.meanings]

    def rows(self, records: Iterable[tuple[Place, list[Any]]]) -> Iterator[tuple[Place, Row]]:
        for place, cells in records:
            # Files that were joined together repeat their header.
            if is_blank(cells) or cells == self._cells:
                continue
            try:
                yield place, self._row(cells)
            except RowError as error:
                raise error_at(place, error) from None

    def _row(self, cells: list[Any]) -> Row:
        width = len(self._header)
        if len(cells) != width and not (
            is_blank(cells[width:]) and self._unnamed.issuperset(self._header[len(cells) :])
        ):
            raise RowError(
                f"the row has {len(cells)} cells, but the header has {width}: {self._header}. Give every row all its "
                "cells, and put quotes around text that holds the separator or a line break."
            )
        if not is_blank(stray := cells[self._named_width :]):
            raise RowError(
                f"the row has {brief(stray)} beyond the last named column, so its cells may have shifted. Put quotes "
                "around text that holds the separator, or name the column."
            )
        row: Row = {}
        for name, meaning, numeric, cell in zip(self._header, self.meanings, self._numeric, cells, strict=False):
            if cell is None or cell == "" or ((numeric or meaning == "label") and is_blank([cell])):
                if name not in self._unnamed:
                    row[name] = None
            elif isinstance(cell, str) and cell[0] in "[{":
                is_ranking = meaning == "output" and self._outputs_are_ranked
                row[name] = (is_ranking and _ranked_texts(cell)) or _structure(cell, name, meaning)
            else:
                row[name] = self._number(cell, name) if numeric else cell
        return row

    def _number(self, cell: Any, column: str) -> float:
        number = to_number(cell, column, decimal_comma=self._decimal_comma or self._decimal_mark == ",")
        if isinstance(cell, str) and (mark := max(",.", key=cell.rfind)) in cell:
            if self._decimal_mark not in (None, mark):
                raise RowError(
                    f"`{column}` is {brief(cell)}, but earlier numbers use {self._decimal_mark!r}, so one of the two "
                    "marks may separate thousands. Use one decimal mark, and no thousands separator."
                )
            self._decimal_mark = mark
        return number


def _ranked_texts(cell: str) -> list[str] | None:
    value = parse_literal(cell)
    return value if isinstance(value, list) and all(isinstance(item, str) for item in value) else None


def _structure(cell: str, column: str, meaning: str) -> Any:
    """What a cell in brackets holds. In a column of text, anything but messages stays text."""
    if meaning in ("tools", "chat_template_kwargs", "fuse_sources") or is_numeric(meaning):
        value = parse_literal(cell)
        return cell if value is None else value
    if meaning not in _MAY_HOLD_MESSAGES or not any(key in cell for key in ("role", "from", "content")):
        return cell
    value = parse_literal(cell)
    if value is None and _MESSAGES_START.match(cell):
        raise RowError(
            f"`{column}` starts as messages, but cannot be read: {brief(cell)}. Check that the cell is complete, or "
            "save the data as JSON Lines."
        )
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = list(map(parse_literal, value))  # `datasets` stores messages of irregular structure as JSON
    is_request = meaning == "input" and isinstance(value, dict) and "messages" in value
    return value if _are_messages(value["messages"] if is_request else value) else cell


def _are_messages(value: Any) -> bool:
    """Stricter than for JSON files, since an answer may be an object such as {"from": "USD", "value": "5"}."""
    items = value if isinstance(value, list) else [value]
    return all(
        is_message(item) and not item.keys().isdisjoint(("content", "value", "tool_calls")) for item in items
    ) and any(is_role(item.get("role") or item.get("from")) for item in items)
