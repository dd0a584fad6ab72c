"""Reads CSV and TSV files, whatever their separator."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from hf_optim.data._columns import ColumnNames
from hf_optim.data._decoding import open_text
from hf_optim.data._errors import Place, Row, RowError, error_at
from hf_optim.data._limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from hf_optim.data._tables import HEADER_SEARCH_ROWS, Table, is_blank

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LONGEST_HEADER = 100_000
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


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
    table = Table((unit, line), header, names, decimal_comma=separator == ";")
    with open_text(path, encoding) as file:
        padded = _is_padded(file, line, separator)
    with open_text(path, encoding) as file:
        unquoted = separator == "\t" and _is_unquoted(file, line, len(header))
    with open_text(path, encoding) as file:
        yield from table.rows(_records(file, unit, line, separator, padded=padded, unquoted=unquoted))


def _find_header(file: TextIO, names: ColumnNames) -> tuple[int, str, list[str]] | None:
    lines: list[str] = []
    rows: list[tuple[int, str, list[str]]] = []
    while len(lines) < HEADER_SEARCH_ROWS and (text := file.readline(_LONGEST_HEADER)):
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
    rows = [text.rstrip().split(separator) for text in lines if not is_blank(text.split(separator))]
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
