"""QAPLIB's and TSPLIB's files."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path

import charset_normalizer
import numpy as np

from hf_optim.solvers.birkhoff._checks import Matrix, check_items
from hf_optim.solvers.birkhoff._problems import QuadraticAssignment, TravellingSalesman

_KEYWORD = re.compile(r"\s*([A-Za-z_]+)\s*:(.*)")
_SECTION = re.compile(r"\s*(\w+_SECTION|EOF)\b\s*:?(.*)", re.IGNORECASE)
# A symmetric matrix's triangle, read by columns, is the other one read by rows.
_TRIANGLES = {
    "UPPER_ROW": (np.triu_indices, 1),
    "LOWER_COL": (np.triu_indices, 1),
    "UPPER_DIAG_ROW": (np.triu_indices, 0),
    "LOWER_DIAG_COL": (np.triu_indices, 0),
    "LOWER_ROW": (np.tril_indices, -1),
    "UPPER_COL": (np.tril_indices, -1),
    "LOWER_DIAG_ROW": (np.tril_indices, 0),
    "UPPER_DIAG_COL": (np.tril_indices, 0),
}


def read_qaplib(path: str | os.PathLike[str]) -> QuadraticAssignment:
    """The problem in the QAPLIB `.dat` file at `path`: n, the flows and the distances, separated by any whitespace."""
    numbers = [number for place, line in _lines(path) for number in _numbers(line, place)]
    n = _size(numbers[0] if numbers else "nothing", f"{path}: the first number")
    _check_count(numbers[1:], 2 * n * n, f"{path}: two matrices of size {n}")
    return QuadraticAssignment(*np.reshape(numbers[1:], (2, n, n)))


def read_tsplib(path: str | os.PathLike[str]) -> TravellingSalesman:
    """The problem in the TSPLIB file at `path`, of the type TSP or ATSP. City k becomes k − 1.

    It reads the weight types EUC, MAN and MAX in 2D and 3D, CEIL_2D, ATT, GEO, and EXPLICIT in every layout, and rounds
    distances as that format prescribes.
    """
    header, sections = _parse_tsplib(path)
    if (kind := header.get("TYPE", "TSP")) not in ("TSP", "ATSP"):
        raise ValueError(f"{path} has the TYPE {kind!r}. Only TSP and ATSP are read.")
    if "FIXED_EDGES_SECTION" in sections:
        raise ValueError(f"{path} fixes edges, which the tour would not respect. Remove FIXED_EDGES_SECTION.")
    n = _size(header.get("DIMENSION", "nothing"), f"{path}: DIMENSION")
    metric = header.get("EDGE_WEIGHT_TYPE")
    if metric == "EXPLICIT":
        layout = header.get("EDGE_WEIGHT_FORMAT")
        return TravellingSalesman(_explicit(sections.get("EDGE_WEIGHT_SECTION", []), layout, n, path))
    if metric not in _METRICS:
        raise ValueError(f"{path}: EDGE_WEIGHT_TYPE is {metric!r}. Use EXPLICIT or one of {', '.join(_METRICS)}.")
    width, numbers = 4 if metric.endswith("3D") else 3, sections.get("NODE_COORD_SECTION", [])
    _check_count(numbers, n * width, f"{path}: the {n} numbered cities of NODE_COORD_SECTION")
    table = np.reshape(numbers, (n, width))
    if missing := set(range(1, n + 1)).difference(table[:, 0]):
        raise ValueError(f"{path}: city {min(missing)} is missing. Number the cities from 1 to {n}.")
    distances = _METRICS[metric](table[table[:, 0].argsort(), 1:])
    np.fill_diagonal(distances, 0)
    return TravellingSalesman(distances)


def _parse_tsplib(path: str | os.PathLike[str]) -> tuple[dict[str, str], dict[str, list[float]]]:
    """The first word of each keyword's value, and the numbers of each section."""
    header: dict[str, str] = {}
    sections: dict[str, list[float]] = {}
    numbers = None
    for place, line in _lines(path):
        if section := _SECTION.fullmatch(line):
            numbers = None if section[1].upper() == "EOF" else sections.setdefault(section[1].upper(), [])
            line = section[2]
        elif keyword := _KEYWORD.fullmatch(line):
            if (name := keyword[1].upper()) in header and name != "COMMENT":
                raise ValueError(f"{place}: {name} is given twice. Keep one instance in a file.")
            header[name] = "".join(keyword[2].upper().split()[:1])
            continue
        if numbers is not None:
            numbers += _numbers(line, place)
        elif line.strip():
            raise ValueError(f"{place}: {line.strip()!r:.60} is in no section, and is not `KEYWORD: value`. Remove it.")
    return header, sections


def _explicit(numbers: list[float], layout: str | None, n: int, path: str | os.PathLike[str]) -> Matrix:
    what = f"{path}: the weights of {n} cities in the layout {layout}"
    if layout == "FULL_MATRIX":
        _check_count(numbers, n * n, what)
        return np.reshape(numbers, (n, n))
    if layout not in _TRIANGLES:
        raise ValueError(f"{path}: EDGE_WEIGHT_FORMAT is {layout!r}. Use FULL_MATRIX, {', '.join(_TRIANGLES)}.")
    indices, offset = _TRIANGLES[layout]
    rows, columns = indices(n, offset)
    _check_count(numbers, len(rows), what)
    distances = np.zeros((n, n))
    distances[rows, columns] = distances[columns, rows] = numbers
    return distances


def _norms(points: Matrix, order: float = 2) -> Matrix:
    return np.linalg.norm(points[:, None] - points, order, axis=-1)


def _rounded(order: float) -> Callable[[Matrix], Matrix]:
    return lambda points: np.floor(_norms(points, order) + 0.5)


def _on_the_globe(points: Matrix) -> Matrix:
    """Coordinates are DDD.MM, degrees and minutes. The short π is the format's own."""
    degrees = np.trunc(points)
    latitude, longitude = (3.141592 * (degrees + 5 * (points - degrees) / 3) / 180).T
    across = np.cos(longitude[:, None] - longitude)
    cosine = (1 + across) * np.cos(latitude[:, None] - latitude) - (1 - across) * np.cos(latitude[:, None] + latitude)
    return np.floor(6378.388 * np.arccos(np.clip(cosine / 2, -1, 1)) + 1)


_METRICS: dict[str, Callable[[Matrix], Matrix]] = {
    **{f"{name}_{d}D": _rounded(order) for name, order in (("EUC", 2), ("MAN", 1), ("MAX", np.inf)) for d in (2, 3)},
    "CEIL_2D": lambda points: np.ceil(_norms(points)),
    "ATT": lambda points: np.ceil(np.sqrt(np.square(points[:, None] - points).sum(-1) / 10)),
    "GEO": _on_the_globe,
}


def _lines(path: str | os.PathLike[str]) -> list[tuple[str, str]]:
    text = charset_normalizer.from_path(Path(path).expanduser()).best()
    if text is None:
        raise ValueError(f"{path} is not a text file. If it is compressed, unpack it.")
    return [(f"{path}, line {number}", line) for number, line in enumerate(str(text).splitlines(), 1)]


def _numbers(line: str, place: str) -> list[float]:
    numbers = [_number(word) for word in line.split()]
    for word, number in zip(line.split(), numbers, strict=True):
        if not math.isfinite(number):
            raise ValueError(f"{place}: {word!r:.40} is not a number. Write numbers as in -1.5, with spaces between.")
    return numbers


def _number(word: str | float) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def _size(word: str | float, what: str) -> int:
    if not ((size := _number(word)).is_integer() and size >= 1):
        raise ValueError(f"{what} must be the number of items, got {word}.")
    check_items(int(size))
    return int(size)


def _check_count(numbers: list[float], expected: int, what: str) -> None:
    if len(numbers) != expected:
        raise ValueError(
            f"{what} take {expected:,} numbers, but there are {len(numbers):,}. Check the size and the end."
        )
