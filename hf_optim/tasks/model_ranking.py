"""Ranking models by the equilibrium of their win rates, from a matrix, a table of pairs or single matches."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, combinations
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_optim.data.columns import ColumnNames, Columns, to_number
from hf_optim.data.errors import Place, Row, RowError, brief, error_at
from hf_optim.data.load import locate, records_of
from hf_optim.solvers import quantum
from hf_optim.solvers.common import check_size
from hf_optim.solvers.quantum.games import MAX_STRATEGIES
from hf_optim.utils.files import read_record, write_record
from hf_optim.utils.folders import Name, claim
from hf_optim.utils.options import one_of

_FORMAT_VERSION = 1
_DEMO = "generated:matches"
_COLUMNS = ("model_a", "model_b", "winner", "loser", "win_rate")
# The share of the match that each verdict gives to `model_a`.
_VERDICTS = {"model_a": 1.0, "a": 1.0, "model_b": 0.0, "b": 0.0}
_VERDICTS |= dict.fromkeys(("tie", "draw", "tie_(bothbad)", "both_bad"), 0.5)
_UNKNOWN = ("", "-", "\u2013", "\u2014", "na", "n/a", "nan")
_COUNTS_OR_DRAWS = re.compile(r"n|weight|(n_|num_)?(counts?|games|matches|votes|wins)|(is_)?(tie|draw)[sd]?", re.I)
_LAYOUTS = (
    "Give matches (model_a, model_b, winner; or winner, loser), pairs (model_a, model_b, win_rate), or a matrix whose "
    "first column names the same models as its header. `--dataset_columns` maps other names, as in model_a=left."
)
Records = Iterator[tuple[Place, Row]]


class _WinRates(NamedTuple):
    names: list[str]
    rates: NDArray[np.float64]  # of the row against the column; NaN where unknown
    description: str


@dataclass(frozen=True)
class ModelRanking:
    """What `rank_models` found. `print` shows it as a table.

    Attributes:
        models: The best first, each with its name (`model`), its `weight` in the equilibrium, its win rate against that
            mixture (`score`) and its `mean_win_rate`.
        gap: No model beats the mixture more than 0.5 + `gap` of the time.
        description: What the data was read as, and what was left out.
    """

    models: list[dict[str, Any]]
    gap: float
    description: str

    def __str__(self) -> str:
        # Control characters in a name must not reach the terminal.
        names = [row["model"] if row["model"].isprintable() else ascii(row["model"]) for row in self.models]
        width = max(len("Model"), *map(len, names))
        lines = [f"{'Model':<{width}}  Weight  Against the mixture  Mean win rate"]
        for name, row in zip(names, self.models, strict=True):
            lines.append(
                f"{name:<{width}}  {row['weight']:>6.1%}  {row['score']:>19.1%}  {row['mean_win_rate']:>13.1%}"
            )
        bound = f"No model beats the mixture more than {0.5 + self.gap:.2%} of the time."
        return "\n\n".join([f"{len(names)} models, from {self.description}.", "\n".join(lines), bound])


def rank_models(
    data: Name | Iterable[Mapping[str, Any]],
    *,
    cells: Literal["rates", "percents", "wins"] = "rates",
    unplayed: Literal["error", "even"] = "error",
    dataset_kwargs: Mapping[str, Any] | None = None,
    output_dir: Name | None = None,
    overwrite_output_dir: bool = False,
) -> ModelRanking:
    """Rank models from their results against each other, as `hf-optim rank_models` does.

    For an array of win rates, use `hf_optim.solvers.quantum.rank_models`.

    - Matches have `winner` and `loser`, or `model_a`, `model_b` and a `winner`. That is one of the two names, or
      `model_a`, `model_b`, `a`, `b`, `tie`, `draw`, `tie (bothbad)` or `both_bad`. A draw is half a win. A column such
      as `count` or `tie` beside them is refused.
    - Pairs have `model_a`, `model_b` and the first one's `win_rate`. One direction is enough.
    - A matrix has the models' names, then a column for each, with the row's rate against the column. A blank, `-` or
      `n/a` is unknown, so one triangle is enough.

    Counting unplayed pairs as even favours the models that avoided the strong ones.

    Args:
        data: Matches, pairs or a matrix: a file, a folder, a data set on the Hub, or rows such as a `Dataset`'s.
        cells: What a matrix or the column `win_rate` holds: rates from 0 to 1, percents, or numbers of wins.
        unplayed: What a pair that never met counts as.
        dataset_kwargs: `load_feedback`'s `split`, `name`, `columns` and `encoding`.
        output_dir: A folder that gets `ranking.json`.
        overwrite_output_dir: Replace a ranking of other data there.
    """
    one_of("rates", "percents", "wins").check("cells", cells)
    if isinstance(data, str) and data == _DEMO:
        data = _generated_matches()
    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    source = path or "The data"
    table = _read_win_rates(_records(data, source, **dataset_kwargs or {}), source, cells)
    found = quantum.rank_models(table.rates, table.names, unplayed=unplayed)
    columns = {"weight": found.weights, "score": found.scores, "mean_win_rate": found.mean_win_rates}
    models = [
        {"model": name, **{key: float(values[found.names.index(name)]) for key, values in columns.items()}}
        for name in found.order
    ]
    if output_dir is not None:
        file = Path(output_dir, "ranking.json")
        with claim(
            output_dir,
            "rank_models",
            {"dataset_name": [table.names, table.rates.tolist()], "unplayed": unplayed},
            results=[file.name],
            inputs=[path],
            overwrite=overwrite_output_dir,
            recognise=lambda _: _holds(file, models),
        ):
            write_record(file, _FORMAT_VERSION, {"gap": found.gap, "models": models}, ensure_ascii=False)
    return ModelRanking(models, found.gap, table.description)


def _holds(file: Path, models: list[dict[str, Any]]) -> bool:
    with suppress(ValueError), read_record(file, _FORMAT_VERSION) as stored:
        means = {row["model"]: round(row["mean_win_rate"], 9) for row in stored["models"]}
        return means == {row["model"]: round(row["mean_win_rate"], 9) for row in models}
    return False


def _generated_matches() -> list[Row]:
    """Three strong models beat each other in a cycle. A fourth loses to each of them, but beats the weak ones."""
    names = ["careful", "concise", "creative", "bully", "small", "tiny"]
    rates = {("careful", "concise"): 0.65, ("concise", "creative"): 0.6, ("careful", "creative"): 0.4}
    rates |= {(name, "bully"): 0.57 for name in names[:3]} | {("bully", name): 0.97 for name in names[4:]}
    rng = np.random.default_rng(0)
    return [
        {"model_a": first, "model_b": second, "winner": first if won else second}
        for first, second in combinations(names, 2)
        for won in rng.random(400) < rates.get((first, second), 0.65)
    ]


def _read_win_rates(records: Records, source: str, cells: str) -> _WinRates:
    if (first := next(records, None)) is None:
        raise ValueError(f"{source} has no rows. {_LAYOUTS}")
    found, records = first[1].keys(), chain([first], records)
    if {"model_a", "model_b", "win_rate"} <= found:
        if "winner" in found:
            raise ValueError(
                f"{source} has both `winner` and `win_rate`. Set one aside: `--dataset_columns winner=None`."
            )
        table = _from_entries(_pair_entries(records), cells, "a table of pairs, with model_a's rate against model_b")
        return _naming_unread(table, found - {"model_a", "model_b", "win_rate"})
    if {"model_a", "model_b", "winner"} <= found or {"winner", "loser"} <= found:
        if cells != "rates":
            raise ValueError(f"{source} holds single matches, to which `cells` does not apply. Leave it out.")
        read = {"model_a", "model_b", "winner"} if "model_a" in found else {"winner", "loser"}
        if counts := sorted(name for name in found - read if _COUNTS_OR_DRAWS.fullmatch(name.strip())):
            raise ValueError(
                f"{source} has the column {counts[0]!r}, but each row would count as one decided match. Write a row "
                "for each match, with `winner` as tie for a draw; or give pairs with a `win_rate`; or remove it."
            )
        return _naming_unread(_from_matches(records), found - read)
    return _from_entries(_matrix_entries(list(records), source), cells, "a matrix of each row against each column")


def _naming_unread(table: _WinRates, columns: set[str]) -> _WinRates:
    note = f"; each row counts once, and the columns {brief(sorted(columns))} were not read"
    return table._replace(description=table.description + note) if columns else table


def _from_matches(records: Records) -> _WinRates:
    """A draw is half a win for each side."""
    wins: dict[tuple[str, str], float] = {}
    skipped = 0
    for place, row in records:
        try:
            first, second, share = _match(row)
        except RowError as error:
            raise error_at(place, error) from None
        if first == second:
            skipped += 1
            continue
        wins[first, second] = wins.get((first, second), 0) + share
        wins[second, first] = wins.get((second, first), 0) + 1 - share
    names, table = _square(wins)
    met = (table + table.T)[~np.isnan(table)]
    description = f"{met.sum() / 2:,.0f} matches, at least {met.min():,.0f} for each pair that met"
    if skipped:
        description += f"; left out {skipped:,} of a model against itself"
    return _WinRates(names, table / (table + table.T), description)


def _records(
    data: Any,
    source: str,
    split: str | None = None,
    name: str | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
) -> Records:
    columns = columns or {}
    if unknown := [ours for ours in columns if ours not in _COLUMNS]:
        raise ValueError(
            f"`--dataset_columns` takes NAME=YOUR_COLUMN, and {unknown} are not valid names. Choose from {_COLUMNS}."
        )
    names = ColumnNames({ours: ours for ours in _COLUMNS if ours not in columns.values()} | dict(columns))
    is_named = isinstance(data, str | os.PathLike)
    if not is_named and (split or name or encoding):
        raise ValueError("A split, configuration or encoding applies only to a file. Remove it, or pass a path.")
    found: Any = locate(data, split, name, False) if is_named else data
    if is_named and isinstance(found, list):
        records = records_of(found, names, encoding)
    else:
        records = (((f"{source}, row", index), row) for index, row in enumerate(found))
    for place, row in records:
        try:
            if not isinstance(row, Mapping):
                raise RowError("it is not a mapping. Pass rows, such as a data frame's `to_dict('records')`.")
            renamed = names.rename(row)
            if missing := [theirs for ours, theirs in columns.items() if theirs and ours not in renamed]:
                raise RowError(f"there is no column {missing[0]!r}. Choose from {brief(list(row))}.")
        except RowError as error:
            raise error_at(place, error) from None
        yield place, renamed


def _name(row: Row, column: str) -> str:
    value = row.get(column)
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise RowError(f"`{column}` is {brief(value)}. Write a model's name.")
    return _normalised(str(value))


def _normalised(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split())


def _match(row: Row) -> tuple[str, str, float]:
    winner = _name(row, "winner")
    verdict = _VERDICTS.get(winner.casefold().replace(" ", "_"))
    if "model_a" not in row and "loser" in row:
        if verdict == 0.5:
            raise RowError("a draw needs both models' names. Use the columns model_a, model_b and winner.")
        return winner, _name(row, "loser"), 1.0
    first, second = _name(row, "model_a"), _name(row, "model_b")
    if winner in (first, second):
        return first, second, float(winner == first)
    if verdict is None:
        raise RowError(f"`winner` is {brief(winner)}. Write model_a, model_b, tie, {first!r} or {second!r}.")
    return first, second, verdict


def _pair_entries(records: Records) -> Iterator[tuple[Place, str, str, Any]]:
    for place, row in records:
        try:
            yield place, _name(row, "model_a"), _name(row, "model_b"), row.get("win_rate")
        except RowError as error:
            raise error_at(place, error) from None


def _matrix_entries(records: list[tuple[Place, Row]], source: str) -> Iterator[tuple[Place, str, str, Any]]:
    """Rows and columns are matched by name, so their orders may differ."""
    header = list(dict.fromkeys(column for _, row in records for column in row))
    try:
        models = [_name(row, header[0]) for _, row in records] if header else []
    except RowError:
        models = []
    # The file readers put some headings, such as "Output", in lower case.
    spelling = {model.casefold(): model for model in models} | {model: model for model in models}
    opponents = [spelling.get(label, spelling.get(label.casefold(), label)) for label in map(_normalised, header[1:])]
    if not models or Counter(opponents) != Counter(models):
        odd = (Counter(models) - Counter(opponents)) + (Counter(opponents) - Counter(models))
        hint = f" As a matrix, its rows and columns differ in {brief(list(odd))}." if {*models} & {*opponents} else ""
        raise ValueError(f"{source} has the columns {brief(header)}.{hint} {_LAYOUTS}")
    for (place, row), model in zip(records, models, strict=True):
        for column, opponent in zip(header[1:], opponents, strict=True):
            yield place, model, opponent, row.get(column)


def _from_entries(entries: Iterator[tuple[Place, str, str, Any]], cells: str, description: str) -> _WinRates:
    numbers: dict[tuple[str, str], float] = {}
    for place, model, opponent, cell in entries:
        try:
            if (model, opponent) in numbers:
                raise RowError(f"{model!r} against {opponent!r} is given twice. Keep one, or give single matches.")
            numbers[model, opponent] = np.nan if model == opponent else _number(cell, f"{model} v {opponent}", cells)
        except RowError as error:
            raise error_at(place, error) from None
    names, table = _square(numbers)
    if cells == "wins":
        table = np.nan_to_num(table)
        table = np.divide(table, table + table.T, out=np.full_like(table, np.nan), where=table + table.T > 0)
    return _WinRates(names, table, description)


def _number(cell: Any, what: str, cells: str) -> float:
    if cell is None or str(cell).strip().casefold() in _UNKNOWN:
        return np.nan
    has_percent_sign = isinstance(cell, str) and cell.rstrip().endswith("%") and cells != "wins"
    # No rate reaches a thousand, so its comma is a decimal mark.
    number = to_number(cell.rstrip()[:-1] if has_percent_sign else cell, what, decimal_comma=cells != "wins")
    number /= 100 if has_percent_sign or cells == "percents" else 1
    if number < 0 or (number > 1 and cells != "wins"):
        raise RowError(f"`{what}` is {brief(cell)}. Write a rate from 0 to 1, or pass `--cells percents` or `wins`.")
    return number


def _square(numbers: Mapping[tuple[str, str], float]) -> tuple[list[str], NDArray[np.float64]]:
    index = {name: position for position, name in enumerate(sorted({name for pair in numbers for name in pair}))}
    if len(index) < 2:
        raise ValueError("A ranking needs results between at least two models. Add some.")
    check_size("The number of models", len(index), MAX_STRATEGIES, "Check that the columns hold models' names.")
    spellings: dict[str, str] = {}
    for name in index:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise ValueError(f"The models {other!r} and {name!r} differ only in case. Spell them alike, or rename one.")
    table = np.full((len(index), len(index)), np.nan)
    for (model, opponent), number in numbers.items():
        table[index[model], index[opponent]] = number
    return list(index), table
