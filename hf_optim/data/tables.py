"""Reading tables: CSV, TSV and Excel workbooks."""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, TextIO
from xml.etree.ElementTree import ParseError

from hf_optim.data.columns import (
    CONVERTED,
    KNOWN,
    LABEL,
    STANDARD,
    ColumnNames,
    is_score_column,
    parse_literal,
    to_number,
)
from hf_optim.data.errors import MAX_ROW_CHARACTERS, ROW_TOO_LONG, Place, Row, RowError, brief, error_at
from hf_optim.data.files import open_binary, open_text
from hf_optim.data.messages import is_message, is_role
from hf_optim.utils.imports import require

_HEADER_SEARCH_ROWS = 100
_MAY_HOLD_MESSAGES = CONVERTED.union(STANDARD)
_MESSAGES_START = re.compile(
    r"""(?:\{\s*['"]messages['"]\s*:\s*)?(?:\[\s*\{\s*['"]content['"]\s*:\s*['"]"""
    r"""|\[?\s*\{\s*['"](?:role|from)['"]\s*:\s*['"](?:system|developer|user|assistant|human|gpt)['"])"""
)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LONGEST_HEADER = 100_000
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


# From cells to rows. A cell is text unless its column says otherwise


def _is_numeric(name: str) -> bool:
    return name in ("score", "rank", "weight") or is_score_column(name)


def _is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _header_strength(cells: Sequence[str], names: ColumnNames) -> tuple[int, int]:
    """The first row with the highest value is the header: two known names settle it, else the most filled cells."""
    known, filled = names.count_known(cells), sum(bool(cell.strip()) for cell in cells)
    return (2, 0) if known >= 2 else (int(known and filled > 1), filled)


class _Table:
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
        verdicts = {*LABEL, "score", "rank", "chosen", "rejected", "rejected_response"}
        self._outputs_are_ranked = verdicts.isdisjoint(self.meanings)
        self._numeric = [_is_numeric(name) for name in self.meanings]

    def rows(self, records: Iterable[tuple[Place, list[Any]]]) -> Iterator[tuple[Place, Row]]:
        for place, cells in records:
            # Files that were joined together repeat their header.
            if _is_blank(cells) or cells == self._cells:
                continue
            try:
                yield place, self._row(cells)
            except RowError as error:
                raise error_at(place, error) from None

    def _row(self, cells: list[Any]) -> Row:
        width = len(self._header)
        # A row may have more cells if they are blank, and fewer if the missing columns have no name.
        if not _is_blank(cells[width:]) or not self._unnamed.issuperset(self._header[len(cells) :]):
            raise RowError(
                f"the row has {len(cells)} cells, but the header has {width}: {self._header}. Give every row all its "
                "cells, and put quotes around text that holds the separator or a line break."
            )
        stray = cells[self._named_width :]
        if not _is_blank(stray):
            raise RowError(
                f"the row has {brief(stray)} beyond the last named column, so its cells may have shifted. Put quotes "
                "around text that holds the separator, or name the column."
            )
        row: Row = {}
        for name, meaning, numeric, cell in zip(self._header, self.meanings, self._numeric, cells, strict=False):
            if cell is None or cell == "" or ((numeric or meaning == "label") and _is_blank([cell])):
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
    if meaning in ("tools", "chat_template_kwargs", "fuse_sources") or _is_numeric(meaning):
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
    if not all(is_message(item) and item.keys() & {"content", "value", "tool_calls"} for item in items):
        return False
    return any(is_role(item.get("role") or item.get("from")) for item in items)


# CSV and TSV


def read_csv(path: Path, names: ColumnNames, encoding: str) -> Iterator[tuple[Place, Row]]:
    # The csv module has one limit for the whole process, of 131,072 characters.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    unit = f"{path}, line"
    with open_text(path, encoding) as file:
        found = _find_header(file, names)
    if found is None:
        return
    line, separator, header = found
    if len(header) == 1:  # a list of prompts, say, whose commas are text
        separator = _NO_SEPARATOR
    table = _Table((unit, line), header, names, decimal_comma=separator == ";")
    with open_text(path, encoding) as file:
        padded = _is_padded(file, line, separator)
    with open_text(path, encoding) as file:
        unquoted = separator == "\t" and _is_unquoted(file, line, len(header))
    with open_text(path, encoding) as file:
        yield from table.rows(_records(file, unit, line, separator, padded=padded, unquoted=unquoted))


def _find_header(file: TextIO, names: ColumnNames) -> tuple[int, str, list[str]] | None:
    lines: list[str] = []
    rows: list[tuple[int, str, list[str]]] = []
    while len(lines) < _HEADER_SEARCH_ROWS and (text := file.readline(_LONGEST_HEADER)):
        lines.append(text)
        readings = [(len(lines), separator, _first_row([text], separator)) for separator in _SEPARATORS]
        for reading in readings:
            if names.count_known(reading[2]) >= 2:
                return reading
        rows.append(max(readings, key=lambda reading: _filled(reading[2])))
        if len(text) == _LONGEST_HEADER:
            break
    for line, separator, cells in rows:
        # A title may hold separators too, but seldom as many as the line right below it.
        if names.count_known(cells) or 1 < _filled(cells) <= len(_first_row(lines[line:], separator)) == len(cells):
            return line, separator, cells
    return max((row for row in rows if _filled(row[2])), key=lambda row: _filled(row[2]) > 1, default=None)


def _first_row(lines: list[str], separator: str) -> list[str]:
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_unquoted(file: TextIO, header_line: int, width: int) -> bool:
    """Whether quotes in a TSV are text: every line is a full row, and some cell opens a quote without being quoted."""
    has_loose_quote = False
    for text in islice(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), header_line, None):
        cells = text.rstrip("\r\n").split("\t")
        if len(cells) != width and text.strip():
            return False
        if '"' in text and not has_loose_quote:
            has_loose_quote = any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_loose_quote


def _is_padded(file: TextIO, header_line: int, separator: str) -> bool:
    """Whether every separator, in the header too, is followed by a space or a quote, as in a typed file."""
    lines = islice(iter(lambda: file.readline(_LONGEST_HEADER), ""), header_line - 1, header_line + 20)
    rows = [text.rstrip().split(separator) for text in lines if not _is_blank(text.split(separator))]
    header, body = (rows[0][1:], rows[1:]) if rows else ([], [])
    return (
        bool(header)
        and all(cell.startswith(" ") for cell in header if cell)
        and all(cell.startswith((" ", '"')) for cells in body for cell in cells[1:] if cell)
    )


def _records(
    file: TextIO, unit: str, header_line: int, separator: str, *, padded: bool, unquoted: bool
) -> Iterator[tuple[Place, list[str]]]:
    header = [file.readline(_LONGEST_HEADER) for _ in range(header_line)][-1]
    line_end = header[len(header.rstrip("\r\n")) :]
    length = 0

    def lines() -> Iterator[str]:
        nonlocal length
        while text := file.readline(MAX_ROW_CHARACTERS + 1):
            length += len(text)
            if length > MAX_ROW_CHARACTERS:
                raise RowError(ROW_TOO_LONG)
            # Whatever changed the file's line ends also changed those inside its cells.
            yield text.removesuffix(line_end) + "\n" if line_end and text.endswith(line_end) else text

    reader = csv.reader(
        lines(),
        delimiter=separator,
        skipinitialspace=padded,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    start = header_line + 1
    try:
        for cells in reader:
            yield (unit, start), cells
            start, length = header_line + reader.line_num + 1, 0
    except RowError as error:
        raise error_at((unit, start), error) from None
    except csv.Error as error:
        cause = f'the quotes do not match ({error}). Put the whole cell in quotes, and write a quote inside it as "".'
        raise error_at((unit, start), cause) from None


# Excel workbooks


def read_xlsx(path: Path, names: ColumnNames) -> Iterator[tuple[Place, Row]]:
    openpyxl = require("openpyxl", extra="xlsx", purpose="Reading an Excel workbook")
    try:
        with (
            open_binary(path) as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
        ):
            headers = [found for sheet in workbook.worksheets if (found := _find_sheet_header(sheet, names))]
            feedback = [found for found in headers if names.count_known(found[2]) >= 2]
            if len(feedback) > 1:
                titles = [sheet.title for sheet, _, _ in feedback]
                raise ValueError(f"{path} has feedback on the sheets {titles}. Save each sheet as a file of its own.")
            for sheet, number, header in (feedback or headers)[:1]:
                unit = f"{path}, sheet {sheet.title!r}, row"
                table = _Table((unit, number), header, names)
                yield from table.rows(_sheet_records(sheet, unit, number + 1, table.meanings))
    except (zipfile.BadZipFile, zlib.error, KeyError, ParseError) as error:
        raise ValueError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from None


def _find_sheet_header(sheet: Any, names: ColumnNames) -> tuple[Any, int, list[str]] | None:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the sheet short
    rows = [
        ["" if value is None else str(value) for value in values]
        for values in sheet.iter_rows(max_row=_HEADER_SEARCH_ROWS, values_only=True)
    ]
    if not any(map(any, rows)):
        return None
    index = max(range(len(rows)), key=lambda index: _header_strength(rows[index], names))
    return sheet, index + 1, rows[index]


def _sheet_records(sheet: Any, unit: str, first: int, meanings: list[str]) -> Iterator[tuple[Place, list[Any]]]:
    for number, cells in enumerate(sheet.iter_rows(min_row=first), first):
        place = (unit, number)
        values = [_value(cell, meaning, place) for cell, meaning in zip(cells, meanings, strict=False)]
        values += [cell.value for cell in cells[len(meanings) :]] + [None] * (len(meanings) - len(cells))
        if sum(len(value) for value in values if isinstance(value, str)) > MAX_ROW_CHARACTERS:
            raise error_at(place, ROW_TOO_LONG)
        yield place, values


def _value(cell: Any, meaning: str, place: Place) -> Any:
    """The cell as the text that was typed, or as a number where its column holds numbers."""
    value = cell.value
    if value is None:
        return None
    if isinstance(value, str) and (cell.data_type != "e" or meaning not in KNOWN):
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if _is_numeric(meaning):
            return value
        if re.fullmatch(r"0+(\.0+)?", cell.number_format):  # 7 shown as 007
            return f"{value:0{len(cell.number_format)}.{len(cell.number_format.partition('.')[2])}f}"
        if cell.number_format in ("General", "@") or meaning in LABEL:
            return str(value)
    if meaning not in KNOWN:
        return str(value)
    raise error_at(
        place,
        f"cell {cell.coordinate} (`{meaning}`) holds a date, an error or a formatted number ({value}), so what was "
        "typed is not known. Format the column as Text and type it again.",
    )
