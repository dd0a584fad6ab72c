"""`read_workload`: from a user's CSV file to a workload."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from hf_optim._logging import get_logger
from hf_optim._options import COUNT, SWITCH, optional
from hf_optim.cooling._physics import GROUPS, RACKS, Array
from hf_optim.cooling._times import resample, seconds_of_dates
from hf_optim.cooling._workload import HIGHEST_LOAD, WET_BULBS, Workload, from_cdu_loads
from hf_optim.cooling._workload_columns import WorkloadColumns
from hf_optim.data._csv import read_csv
from hf_optim.data._decoding import detect_encoding
from hf_optim.data._errors import Place, RowError, error_at
from hf_optim.data._values import to_number

logger = get_logger(__name__)

_DAY, _MOST_DAYS = 24 * 3600, 366
_LONG_GAP = 10  # usual intervals


def read_workload(
    path: str | os.PathLike[str],
    *,
    cabinets: int | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    units: Mapping[str, str] | None = None,
    day_first: bool | None = None,
    encoding: str | None = None,
) -> Workload:
    """Read a CSV file, perhaps gzipped, of a time, a wet bulb, and a load for each CDU or for each blade group.

    A header such as `time_s,cdu1_kw,cdu2_kw,wet_bulb_c` or `Timestamp;Cabinet 1 group 1 (W);...;Wet bulb (°F)` needs
    no options. Each of a CDU's nine blade groups takes a ninth of its load, the second and third of a rack with
    circular delays of 1,800 and 3,600 steps. Rows that are not 15 seconds apart are resampled: a load holds until the
    next row and is averaged over each step, and the wet bulb is interpolated.

    Args:
        path: The file.
        cabinets: Read only this many, those with the lowest numbers or the first in `columns`.
        columns: Your names for "time", "date" (if it stands apart) and "wet_bulb", and a list of them for either
            "cdus" or "groups" (three for each cabinet in turn).
        units: Where the header has none: "load" in "W", "kW" or "MW"; "wet_bulb" in "degC", "degF" or "K"; "time" in
            "s", "ms", "min", "h" or "d".
        day_first: Whether 01/02/2024 is in February. It is needed only where the file leaves that open.
        encoding: By default it is detected.
    """
    optional(COUNT).check("cabinets", cabinets)
    optional(SWITCH).check("day_first", day_first)
    for name, option in (("columns", columns), ("units", units)):
        if not isinstance(option, Mapping | None):
            raise TypeError(f"`{name}` must be a dictionary with keys such as 'wet_bulb', got {option!r}.")
    path, found = Path(path).expanduser(), WorkloadColumns(cabinets, columns or {}, units or {})
    places, cells = _read_cells(path, found, encoding)
    if found.unread and not found.names_loads():
        if doubtful := [name for name in found.unread if re.search(r"(cdu|cabinet|rack).*w\W*$", name, re.IGNORECASE)]:
            raise ValueError(f"{path}: {doubtful} may hold loads too. Name all that do in `columns`.")
        logger.warning("%s: the columns %s are not read. To choose the loads, pass `columns`.", path, found.unread)

    def numbers(name: str, bounds: tuple[float, float], unit: str) -> Array:
        values = found.units[name].to_ours(np.array(cells[name]))
        for row in np.flatnonzero((values < bounds[0]) | (values > bounds[1]))[:1]:
            raise error_at(
                places[row],
                f"`{name}` is {values[row]:g} {unit}, but must lie from {bounds[0]:g} to {bounds[1]:g} {unit}. "
                "Correct the cell, or the column's unit.",
            )
        return values

    highest = HIGHEST_LOAD * (1 if found.has_groups else RACKS * GROUPS)
    loads = np.stack([numbers(name, (0, highest), "kW") for name in found.loads], axis=1)
    if loads.max() < highest / 1000:
        raise ValueError(f"{path}: no load is above {loads.max():g} kW. Correct their unit, or the decimal mark.")
    wet_bulb = numbers(found.wet_bulb, WET_BULBS, "°C")
    seconds = _seconds(found, places, cells, day_first)
    order = slice(None, None, -1 if np.sign(np.diff(seconds)).sum() < 0 else 1)  # some exports put the newest first
    _check_times(seconds[order], places[order], found.times[-1])
    loads, wet_bulb = resample(seconds[order], loads[order], wet_bulb[order])
    if found.has_groups:
        return Workload(loads.reshape(len(loads), -1, GROUPS), wet_bulb)
    return from_cdu_loads(loads, wet_bulb)


def _read_cells(path: Path, found: WorkloadColumns, encoding: str | None) -> tuple[list[Place], dict[str, list]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Pass the path of a workload's CSV file.")
    if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise ValueError(f"{path} is not a CSV file. Save it as one.")
    try:
        encoding = codecs.lookup(encoding or detect_encoding(path)).name
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Pass a name such as 'cp1252' or 'utf-16'.") from None
    places: list[Place] = []
    cells: dict[str, list] = {}
    for place, row in read_csv(path, found, encoding):
        places.append(place)
        for name in (*found.times, *found.loads, found.wet_bulb):
            if row.get(name) is None:
                raise error_at(place, f"`{name}` is empty. Fill the cell, or remove the row to keep the one before it.")
            cells.setdefault(name, []).append(row[name])
    if not places:
        raise ValueError(f"{path} has no rows. Write a header such as time_s,cdu1_kw,wet_bulb_c and rows below it.")
    return places, cells


def _seconds(found: WorkloadColumns, places: list[Place], cells: dict[str, list], day_first: bool | None) -> Array:
    column = found.times[-1]
    if column in found.units:
        return found.units[column].to_ours(np.array(cells[column]))
    texts = [" ".join(str(cells[name][row]).strip() for name in found.times) for row in range(len(places))]
    try:
        to_number(texts[0], column)
    except RowError:
        return seconds_of_dates(texts, places, column, day_first)
    raise error_at(places[0], f"`{column}` has no unit. Pass units={{'time': UNIT}}, with s, ms, min, h or d.")


def _check_times(seconds: Array, places: list[Place], column: str) -> None:
    intervals = np.diff(seconds)
    for row in np.flatnonzero(intervals <= 0)[:1]:
        raise error_at(
            places[row + 1],
            f"`{column}` is not later than in line {places[row][1]}. Sort the rows and give each its own time, with "
            "seconds, and with a time zone if the clocks change.",
        )
    for row in np.flatnonzero(seconds - seconds[0] > _MOST_DAYS * _DAY)[:1]:
        raise error_at(
            places[row], f"`{column}` is over {_MOST_DAYS} days after the start. Check its unit, or cut the file."
        )
    if len(intervals) and intervals.max() > _LONG_GAP * np.median(intervals):
        row = int(intervals.argmax())
        message = "%s %s: `%s` jumps by %g s, where %g s is usual. The loads before a gap are held through it."
        logger.warning(message, *places[row + 1], column, intervals[row], np.median(intervals))
