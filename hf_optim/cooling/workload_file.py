"""`read_workload`: from a user's CSV file to a workload."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from hf_optim.cooling.physics import GROUPS, POWER, RACKS, STEP_SECONDS, TEMPERATURE, TIME, Array, Unit
from hf_optim.cooling.workload import HIGHEST_LOAD, WET_BULBS, Workload, from_cdu_loads
from hf_optim.data.columns import ColumnNames, to_number
from hf_optim.data.errors import Place, RowError, brief, error_at
from hf_optim.data.tables import read_csv
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, SWITCH, optional

logger = get_logger(__name__)

_HALF_A_DAY = 12 * 3600
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_EITHER_ORDER = re.compile(r"(?<![\d:/.-])\d\d?([/.-])\d\d?\1\d\d")
_WITH_POINTS = re.compile(r"\b\d\d?\.\d\d?\.\d\d")
_ZONE = re.compile(r"\b[A-Z]{1,4}T\b(?=\s*$)")
_NOT_A_NUMBER = re.compile(r"\d[/.-]\d+[/.-]\d|\d:\d|\dT\d|[A-Za-z]{3}.*\d")
_UNITS = {"time": TIME, "load": POWER, "wet_bulb": TEMPERATURE}
_SPELLED_OUT = {
    **{"sec": "s", "secs": "s", "second": "s", "seconds": "s", "milliseconds": "ms"},
    **{"minute": "min", "minutes": "min", "hr": "h", "hour": "h", "hours": "h", "days": "d"},
    **{"watt": "w", "watts": "w", "kilowatt": "kw", "kilowatts": "kw", "megawatt": "mw", "megawatts": "mw"},
    **{"c": "degc", "celsius": "degc", "f": "degf", "fahrenheit": "degf", "kelvin": "k"},
}
_FILLERS = {"in", "deg", "degree", "degrees", "utc"}
_LOAD = "(?:it|load|power|heat)*"
_PATTERNS = {
    "date": re.compile("date"),
    "time": re.compile("t|(?:date|elapsed|unix|epoch|local)?time(?:stamp)?|elapsed|epoch"),
    "wet_bulb": re.compile("(?:oa|outdoor|outside|ambient)?(?:air)?(?:t|temp)?(?:wetbulb|wb)(?:t|temp|temperature)?"),
    "cdus": re.compile(rf"{_LOAD}cdu(\d*){_LOAD}"),
    "groups": re.compile(rf"{_LOAD}(?:cdu|cabinet|cab|rack)(\d+)(?:bladegroup|blade|group|g)(\d+){_LOAD}"),
}
_KIND = {"date": "time", "time": "time", "wet_bulb": "wet_bulb", "cdus": "load", "groups": "load"}
_ADVICE = {
    "time": "the time. Name it `time_s` or `timestamp`, or pass columns={'time': NAME}",
    "wet_bulb": "the wet bulb. Name it `wet_bulb_c`, or pass columns={'wet_bulb': NAME}",
    "cdus": "a load. Name them like `cdu1_kw` or `cabinet1_group1_kw`, or list them in `columns` as 'cdus' or 'groups'",
}
_DAY, _MAX_DAYS = 24 * 3600, 366
_LONG_GAP = 10  # usual intervals


# Dates and resampling.


def _first(mask: NDArray[np.bool_]) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _seconds_of_dates(texts: list[str], places: list[Place], column: str, day_first: bool | None) -> Array:
    """Only differences matter, so the order of day and month is asked for only where it changes them."""
    clocks = [clock for text in texts if (clock := _CLOCK.fullmatch(text))]
    if len(clocks) == len(texts):
        seconds = np.array([[float(part.replace(",", ".")) for part in c.groups("0")] for c in clocks]) @ [3600, 60, 1]
        if (row := _first(np.diff(seconds) < -_HALF_A_DAY)) is not None:
            raise error_at(places[row + 1], f"`{column}` seems to pass midnight. Add the date, or count seconds.")
        return seconds
    if day_first is None and _WITH_POINTS.search(texts[0]):
        day_first = True
    is_ambiguous = day_first is None and any(map(_EITHER_ORDER.search, texts))
    orders = (True, False) if is_ambiguous else (bool(day_first),)
    readings = [_seconds(texts, places, column, order) for order in orders]
    # An order under which the times are not monotonic is ruled out.
    readings = [seconds for seconds in readings if len(set(np.sign(np.diff(seconds)))) < 2] or readings[:1]
    if (row := _first(readings[0] != readings[-1])) is not None:
        raise error_at(
            places[row],
            f"`{column}` is {texts[row]!r}, which may start with the day or with the month. Pass `day_first`, or "
            "write dates as 2024-04-07 13:00:15.",
        )
    return readings[0]


def _seconds(texts: list[str], places: list[Place], column: str, day_first: bool) -> Array:
    dates: list[datetime] = []
    for text, place in zip(texts, places, strict=True):
        try:
            dates.append(_parse_date(text, day_first))
        except (ValueError, OverflowError):
            raise error_at(place, f"`{column}` is {brief(text)}. Write a date such as 2024-04-07 13:00:15.") from None
        if (dates[-1].tzinfo is None) != (dates[0].tzinfo is None):
            raise error_at(place, f"`{column}` is {text!r}, after {texts[0]!r}. Give all rows a time zone, or none.")
    for text, place, date in zip(texts, places, dates, strict=True):
        if date.tzinfo is None and _ZONE.findall(text) != _ZONE.findall(texts[0]):
            raise error_at(place, f"`{column}` is {text!r}, after {texts[0]!r}. Write zones as offsets: -05:00.")
    # Without a zone, `timestamp` would apply this computer's summer time.
    stamps = np.array([moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in dates])
    return stamps - stamps[0]


def _parse_date(text: str, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        # dateutil would take a bare number for a day of this month, and a bare clock for today's.
        if not _NOT_A_NUMBER.search(text) or _CLOCK.fullmatch(text):
            raise
    day_first = day_first and bool(_EITHER_ORDER.search(text))
    return parser.parse(text, dayfirst=day_first, tzinfos=lambda name, offset: offset)


def _resample(seconds: Array, loads: Array, wet_bulb: Array) -> tuple[Array, Array]:
    """A row's load holds until the next row, and the last for the usual interval; a step takes the mean over it.

    That keeps the energy. The wet bulb is interpolated at the start of each step.
    """
    intervals = np.diff(seconds)
    if np.allclose(intervals, STEP_SECONDS, rtol=0, atol=1e-3):
        return loads, wet_bulb
    times = np.append(seconds, seconds[-1] + np.median(intervals)) - seconds[0]
    # The last step may be covered only in part. The margin absorbs rounding in the times.
    edges = np.append(np.arange(0, max(times[-1] - 1e-3, times[-1] / 2), STEP_SECONDS), times[-1])
    energy = np.vstack([np.zeros_like(loads[0]), np.cumsum(loads * np.diff(times)[:, None], axis=0)])
    at_edges = np.stack([np.interp(edges, times, column) for column in energy.T], axis=1)
    means = np.diff(at_edges, axis=0) / np.diff(edges)[:, None]
    return means.clip(loads.min(0), loads.max(0)), np.interp(edges[:-1], times[:-1], wet_bulb)


# The header: which column holds what, and in which unit.


class _WorkloadColumns(ColumnNames):
    """Stands in for the names of feedback in `read_csv`, and keeps what it finds in the header."""

    def __init__(
        self, cabinets: int | None, columns: Mapping[str, str | Sequence[str]], units: Mapping[str, str]
    ) -> None:
        super().__init__(None)
        if not set(columns) <= set(_PATTERNS) or {"cdus", "groups"} <= set(columns):
            raise ValueError(
                f"`columns` has the keys {list(columns)}. Use only 'date', 'time', 'wet_bulb', and 'cdus' or 'groups'."
            )
        for kind, unit in units.items():
            if kind not in _UNITS or not _unit_named(str(unit), kind):
                choices = {kind: list(known) for kind, known in _UNITS.items()}
                raise ValueError(f"`units` has {kind!r}: {unit!r}. Choose from {choices}.")
        self._cabinets, self._given_units = cabinets, units
        self._given = {role: [names] if isinstance(names, str) else list(names) for role, names in columns.items()}
        self.times: list[str] = []  # a time, or a date and a time of day
        self.loads: list[str] = []
        self.unread: list[str] = []
        self.units: dict[str, Unit] = {}
        self.wet_bulb, self.has_groups = "", False

    def count_known(self, found: Iterable[str]) -> int:
        given = {_plain(name) for names in self._given.values() for name in names}
        return sum(_plain(name) in given or any(_numbers(name, role) is not None for role in _KIND) for name in found)

    def resolve(self, found: Iterable[str]) -> list[str]:
        header = list(found)
        roles = {role: self._find(role, header) for role in _PATTERNS}
        if roles["cdus"] and roles["groups"]:
            raise RowError("there are loads of CDUs and of blade groups. Name those to read in `columns`.")
        self.times, loads = roles["date"] + roles["time"], roles["cdus"] + roles["groups"]
        for role, names in (("time", self.times), ("wet_bulb", roles["wet_bulb"]), ("cdus", loads)):
            if not names:
                raise RowError(f"none of {header} holds {_ADVICE[role]}.")
        for role in ("date", "time", "wet_bulb"):
            if len(roles[role]) > 1:
                raise RowError(f"{roles[role]} may each be the {role}. Pass one as columns={{{role!r}: NAME}}.")
        self.wet_bulb, self.has_groups = roles["wet_bulb"][0], bool(roles["groups"])
        self.loads = self._first_cabinets(loads)
        known = [*self.times, self.wet_bulb, *loads]
        if twice := [name for name in known if max(header.count(name), known.count(name)) > 1]:
            raise RowError(f"the column `{twice[0]}` appears twice. Name each column once.")
        self.unread = [name for name in header if name not in known and not re.fullmatch(r"column_\d+", name)]
        kinds = {self.wet_bulb: "wet_bulb", **dict.fromkeys(self.loads, "load")}
        if len(self.times) == 1:
            kinds[self.times[0]] = "time"
        self.units = {name: unit for name, kind in kinds.items() if (unit := self._unit(name, kind))}
        # A table reads a "score" as a number, and holds the whole file to one decimal mark.
        return ["score" if name in self.units else "" for name in header]

    def names_loads(self) -> bool:
        return not self._given.keys().isdisjoint(("cdus", "groups"))

    def _find(self, role: str, header: list[str]) -> list[str]:
        if role in self._given:
            return [_matching_column(name, header) for name in self._given[role]]
        if any(_KIND[other] == _KIND[role] for other in self._given):
            return []
        numbered = sorted((numbers, name) for name in header if (numbers := _numbers(name, role)) is not None)
        if _KIND[role] == "load":
            _check_numbering(numbered)
        return [name for _, name in numbered]

    def _first_cabinets(self, loads: list[str]) -> list[str]:
        width = GROUPS if self.has_groups else 1
        available, left = divmod(len(loads), width)
        if left:
            raise RowError(f"`columns` names {len(loads)} blade groups. Name {GROUPS} for each cabinet.")
        if (self._cabinets or 0) > available:
            raise RowError(f"there are loads for {available} cabinets, but `cabinets` is {self._cabinets}. Lower it.")
        return loads[: width * (self._cabinets or available)]

    def _unit(self, name: str, kind: str) -> Unit | None:
        stated = _split(name, kind)[1]
        given = _unit_named(self._given_units.get(kind, ""), kind)
        if stated and given and stated != given:
            raise RowError(f"`{name}` is in {stated}, but `units` says {given}. Correct one of them.")
        if unit := stated or given:
            return _UNITS[kind][unit]
        if kind == "time":
            return None
        raise RowError(
            f"`{name}` has no unit. End its name with one of {list(_UNITS[kind])}, or pass units={{{kind!r}: UNIT}}."
        )


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFKC", name.replace("º", "°")).casefold())


def _plain(name: str) -> str:
    return " ".join(_words(name))


def _unit_named(text: str, kind: str) -> str | None:
    word = "".join(word for word in _words(text) if word not in _FILLERS)
    return next((unit for unit in _UNITS[kind] if unit.casefold() == _SPELLED_OUT.get(word, word)), None)


def _split(name: str, kind: str) -> tuple[str, str | None]:
    """From "Wet bulb (°C)" or "WetBulbC" to ("wetbulb", "degC")."""
    for text in (name, re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)):
        words = [word for word in _words(text) if word not in _FILLERS]
        if words and (unit := _unit_named(words[-1], kind)):
            return "".join(words[:-1]).removesuffix("deg"), unit
    return "".join(words), None


def _numbers(name: str, role: str) -> tuple[int, ...] | None:
    """The cabinet's and the group's number, if the name has this role."""
    stem, unit = _split(name, _KIND[role])
    match = _PATTERNS[role].fullmatch("time" if unit and not stem else stem)
    return None if match is None else tuple(int(number or 0) for number in match.groups())


def _check_numbering(numbered: list[tuple[tuple[int, ...], str]]) -> None:
    counts = Counter(numbers for numbers, _ in numbered)
    if same := [name for numbers, name in numbered if counts[numbers] > 1]:
        raise RowError(f"the columns {same} hold the same load. Remove all but one, or name the loads in `columns`.")
    for cabinet, count in Counter(numbers[0] for numbers in counts if len(numbers) == 2).items():
        if count != GROUPS:
            raise RowError(f"cabinet {cabinet} has {count} blade groups. Give each cabinet {GROUPS} columns.")


def _matching_column(name: str, header: list[str]) -> str:
    matches = [name] if name in header else [found for found in header if _plain(found) == _plain(name)]
    if len(matches) != 1:
        raise RowError(f"`columns` names {name!r}, but the columns found are {header}. Use one of those.")
    return matches[0]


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
    circular delays of 1,800 and 3,600 steps. That keeps the energy, but flattens the CDU's peaks. Rows that are not 15
    seconds apart are resampled: a load holds until the next row and is averaged over each step, and the wet bulb is
    interpolated.

    - Case, spaces and punctuation in the header do not matter. A load, a wet bulb or a numeric time needs a unit; a
      spreadsheet's serial dates are in "d". Where the clocks change, give the times with their offset from UTC.
    - Rows run from the oldest or from the newest, over at most 366 days. A gap of over ten median intervals gives a
      warning.
    - Empty cells, a row of units or totals, numbers such as `1,013,385`, loads that are all near zero, and a column
      that may be a misspelt load are refused. A single point is a decimal mark.

    LC-Opt also clips the loads, divides them by 15 and raises the wet bulb by 15 K. This does not.

    Args:
        path: The file.
        cabinets: Read only this many, those with the lowest numbers or the first in `columns`.
        columns: Your names for "time", "date" (if it stands apart) and "wet_bulb", and a list of them for either
            "cdus" or "groups" (three for each cabinet in turn).
        units: Where the header has none: "load" in "W", "kW" or "MW"; "wet_bulb" in "degC", "degF" or "K"; "time" in
            "s", "ms", "min", "h" or "d".
        day_first: Whether 01/02/2024 is in February. It is needed only where the file leaves that open.
        encoding: Python's name for it, if the file is neither UTF-8 nor has a byte-order mark.
    """
    optional(COUNT).check("cabinets", cabinets)
    optional(SWITCH).check("day_first", day_first)
    for name, option in (("columns", columns), ("units", units)):
        if not isinstance(option, Mapping | None):
            raise TypeError(f"`{name}` must be a dictionary with keys such as 'wet_bulb', got {option!r}.")
    path, found = Path(path).expanduser(), _WorkloadColumns(cabinets, columns or {}, units or {})
    places, cells = _read_cells(path, found, encoding)
    if found.unread and not found.names_loads():
        if doubtful := [name for name in found.unread if re.search(r"(cdu|cabinet|rack).*w\W*$", name, re.IGNORECASE)]:
            raise ValueError(f"{path}: {doubtful} may hold loads too. Name all that do in `columns`.")
        logger.warning("%s: the columns %s are not read. To choose the loads, pass `columns`.", path, found.unread)

    def numbers(name: str, bounds: tuple[float, float], unit: str) -> Array:
        values = found.units[name].to_ours(np.array(cells[name]))
        if (row := _first((values < bounds[0]) | (values > bounds[1]))) is not None:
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
    seconds = _row_seconds(found, places, cells, day_first)
    order = slice(None, None, -1 if np.sign(np.diff(seconds)).sum() < 0 else 1)  # some exports put the newest first
    _check_times(seconds[order], places[order], found.times[-1])
    loads, wet_bulb = _resample(seconds[order], loads[order], wet_bulb[order])
    if found.has_groups:
        return Workload(loads.reshape(len(loads), -1, GROUPS), wet_bulb)
    return from_cdu_loads(loads, wet_bulb)


def _read_cells(path: Path, found: _WorkloadColumns, encoding: str | None) -> tuple[list[Place], dict[str, list]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Pass the path of a workload's CSV file.")
    if path.suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise ValueError(f"{path} is not a CSV file. Save it as one.")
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


def _row_seconds(found: _WorkloadColumns, places: list[Place], cells: dict[str, list], day_first: bool | None) -> Array:
    column = found.times[-1]
    if column in found.units:
        return found.units[column].to_ours(np.array(cells[column]))
    texts = [" ".join(str(cells[name][row]).strip() for name in found.times) for row in range(len(places))]
    try:
        to_number(texts[0], column)
    except RowError:
        return _seconds_of_dates(texts, places, column, day_first)
    raise error_at(places[0], f"`{column}` has no unit. Pass units={{'time': UNIT}}, with s, ms, min, h or d.")


def _check_times(seconds: Array, places: list[Place], column: str) -> None:
    intervals = np.diff(seconds)
    if (row := _first(intervals <= 0)) is not None:
        raise error_at(
            places[row + 1],
            f"`{column}` is not later than in line {places[row][1]}. Sort the rows and give each its own time, with "
            "seconds, and with a time zone if the clocks change.",
        )
    if (row := _first(seconds - seconds[0] > _MAX_DAYS * _DAY)) is not None:
        raise error_at(
            places[row], f"`{column}` is over {_MAX_DAYS} days after the start. Check its unit, or cut the file."
        )
    if len(intervals) and intervals.max() > _LONG_GAP * np.median(intervals):
        row = int(intervals.argmax())
        message = "%s %s: `%s` jumps by %g s, where %g s is usual. The loads before a gap are held through it."
        logger.warning(message, *places[row + 1], column, intervals[row], np.median(intervals))
