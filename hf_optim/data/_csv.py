"""Reads CSV and TSV files, whatever their separator."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from hf_optim.data._columns import ColumnNames
from hf_optim.data._decoding import open_text
from hf_optim.data._errors import Place, Row, RowError, error_at
from hf_optim.data._limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from hf_optim.data._tables import HEADER_SEARCH_ROWS, Table, header_strength, is_blank

_SEPARATORS = ",;\t|"
_LONGEST_HEADER = 100_000


def read_csv(path: Path, names: ColumnNames, encoding: str) -> Iterator[tuple[Place, Row]]:
    # The csv module has one limit for the whole process, of 131,072 characters.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    unit = f"{path}, line"
    with open_text(path, encoding) as file:
        found = _find_header(file, names)
    if found is None:
        return
    line, separator, header = found
    table = Table((unit, line), header, names, decimal_comma=separator == ";")
    with open_text(path, encoding) as file:
        padded = _is_padded(file, line, separator)
    with open_text(path, encoding) as file:
        yield from table.rows(_records(file, unit, line, separator, padded=padded))


def _find_header(file: TextIO, names: ColumnNames) -> tuple[int, str, list[str]] | None:
    best, strongest = None, (0, 0)
    for line in range(1, HEADER_SEARCH_ROWS + 1):
        text = file.readline(_LONGEST_HEADER)
        for separator in _SEPARATORS:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            strength = header_strength(cells, names)
            # Without a known name, a later line of prose would win by its commas.
            if strength > strongest and (strength[0] == 2 or best is None or best[0] == line or strongest[1] < 2):
                best, strongest = (line, separator, cells), strength
        if strongest[0] == 2 or len(text) == _LONGEST_HEADER:
            break
    return best


def _is_padded(file: TextIO, header_line: int, separator: str) -> bool:
    """Whether every separator, in the header too, is followed by a space, as in a file that was typed."""
    lines = islice(iter(lambda: file.readline(_LONGEST_HEADER), ""), header_line - 1, header_line + 20)
    rows = [text.rstrip().split(separator) for text in lines if not is_blank(text.split(separator))]
    return all(cell.startswith(" ") for cells in rows for cell in cells[1:] if cell)


def _records(
    file: TextIO, unit: str, header_line: int, separator: str, *, padded: bool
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

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=padded, strict=True)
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
