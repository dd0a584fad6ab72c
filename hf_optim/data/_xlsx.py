"""Reads Excel workbooks."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from hf_optim._extras import require
from hf_optim.data._columns import KNOWN, LABEL, ColumnNames
from hf_optim.data._decoding import open_binary
from hf_optim.data._errors import Place, Row, error_at
from hf_optim.data._limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from hf_optim.data._tables import HEADER_SEARCH_ROWS, Table, header_strength, is_numeric


def read_xlsx(path: Path, names: ColumnNames) -> Iterator[tuple[Place, Row]]:
    openpyxl = require("openpyxl", extra="xlsx", purpose="Reading an Excel workbook")
    try:
        with (
            open_binary(path) as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
        ):
            headers = [found for sheet in workbook.worksheets if (found := _find_header(sheet, names))]
            feedback = [found for found in headers if names.count_known(found[2]) >= 2]
            if len(feedback) > 1:
                titles = [sheet.title for sheet, _, _ in feedback]
                raise ValueError(f"{path} has feedback on the sheets {titles}. Save each sheet as a file of its own.")
            for sheet, number, header in (feedback or headers)[:1]:
                unit = f"{path}, sheet {sheet.title!r}, row"
                table = Table((unit, number), header, names)
                yield from table.rows(_records(sheet, unit, number + 1, table.meanings))
    except (zipfile.BadZipFile, zlib.error, KeyError, ParseError) as error:
        raise ValueError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from None


def _find_header(sheet: Any, names: ColumnNames) -> tuple[Any, int, list[str]] | None:
    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the sheet short
    rows = [
        ["" if value is None else str(value) for value in values]
        for values in sheet.iter_rows(max_row=HEADER_SEARCH_ROWS, values_only=True)
    ]
    if not any(map(any, rows)):
        return None
    index = max(range(len(rows)), key=lambda index: header_strength(rows[index], names))
    return sheet, index + 1, rows[index]


def _records(sheet: Any, unit: str, first: int, meanings: list[str]) -> Iterator[tuple[Place, list[Any]]]:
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
        if is_numeric(meaning):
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
