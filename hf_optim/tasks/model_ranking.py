"""`hf-optim rank_models`: the equilibrium of models' win rates, from a matrix, a table of pairs or single matches."""

import argparse
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain, combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_optim.data.columns import ColumnNames, Columns, to_number
from hf_optim.data.errors import Place, Row, RowError, brief, error_at
from hf_optim.data.load import encodings_of, locate, records_of
from hf_optim.scripts.arguments import add_data_flags, command_parser, reading_options
from hf_optim.solvers.common import check_size
from hf_optim.solvers.quantum import EquilibriumResult, rank_models
from hf_optim.solvers.quantum.games import MAX_STRATEGIES
from hf_optim.utils.files import read_record, write_record
from hf_optim.utils.folders import claim

_FORMAT_VERSION = 1
COLUMNS = ("model_a", "model_b", "winner", "loser", "win_rate")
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


class WinRates(NamedTuple):
    names: list[str]
    rates: NDArray[np.float64]  # of the row against the column; NaN where unknown
    description: str


def main(argv: list[str]) -> None:
    options = _parse(argv)
    if options.dataset_name is None:
        table = _generated_matches()
    else:
        table = _read_win_rates(options.dataset_name, options.cells or "rates", **reading_options(options))
    print(f"{len(table.names)} models, from {table.description}{' (generated)' * (options.dataset_name is None)}.")
    file = options.output_dir / "ranking.json"
    solve = cache(lambda: rank_models(table.rates, table.names, unplayed=options.unplayed))
    with claim(
        options.output_dir,
        "rank_models",
        {"dataset_name": [table.names, table.rates.tolist()], "unplayed": options.unplayed},
        results=[file.name],
        inputs=[options.dataset_name],
        overwrite=options.overwrite_output_dir,
        recognise=lambda _: _holds(file, solve()),
    ):
        ranking = solve()
        _show(rows := _standings(ranking))
        write_record(file, _FORMAT_VERSION, {"gap": ranking.gap, "models": rows}, ensure_ascii=False)
    print(f"\nNo model beats the mixture more than {0.5 + ranking.gap:.2%} of the time. Saved {file}")


def _holds(file: Path, ranking: EquilibriumResult) -> bool:
    with suppress(ValueError), read_record(file, _FORMAT_VERSION) as stored:
        means = {row["model"]: round(row["mean_win_rate"], 9) for row in stored["models"]}
        return means == {row["model"]: round(row["mean_win_rate"], 9) for row in _standings(ranking)}
    return False


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = command_parser("rank_models")
    parser.add_argument("--dataset_name", help="a file, a folder or a data set on the Hub; by default, a demo")
    parser.add_argument(
        "--cells", choices=["rates", "percents", "wins"], help="what a matrix or `win_rate` holds (default: rates)"
    )
    parser.add_argument(
        "--unplayed", choices=["error", "even"], default="error", help="what a pair that never met counts as"
    )
    parser.add_argument("--output_dir", type=Path, default=Path("runs/rank_models"), help="gets ranking.json")
    parser.add_argument("--overwrite_output_dir", action="store_true", help="replace another run's ranking there")
    add_data_flags(parser, columns=f"ours: {', '.join(COLUMNS)}")
    options = parser.parse_args(argv)
    if options.dataset_name is None and (options.cells or any(reading_options(options).values())):
        raise ValueError("These options say how to read a file. Name one with `--dataset_name`.")
    return options


def _generated_matches(per_pair: int = 400) -> WinRates:
    """Three strong models beat each other in a cycle. A fourth loses to each of them, but routs the weak ones."""
    names = ["careful", "concise", "creative", "bully", "small", "tiny"]
    rates = {("careful", "concise"): 0.65, ("concise", "creative"): 0.6, ("careful", "creative"): 0.4}
    rates |= {(name, "bully"): 0.57 for name in names[:3]} | {("bully", name): 0.97 for name in names[4:]}
    rng = np.random.default_rng(0)
    rows = (
        {"model_a": first, "model_b": second, "winner": first if won else second}
        for first, second in combinations(names, 2)
        for won in rng.random(per_pair) < rates.get((first, second), 0.65)
    )
    return _from_matches((("generated match", index), row) for index, row in enumerate(rows))


def _standings(ranking: EquilibriumResult) -> list[dict[str, Any]]:
    columns = {"weight": ranking.weights, "score": ranking.scores, "mean_win_rate": ranking.mean_win_rates}
    return [
        {"model": name, **{key: float(values[ranking.names.index(name)]) for key, values in columns.items()}}
        for name in ranking.order
    ]


def _show(rows: list[dict[str, Any]]) -> None:
    # Control characters in a name must not reach the terminal.
    names = [row["model"] if row["model"].isprintable() else ascii(row["model"]) for row in rows]
    width = max(len("Model"), *map(len, names))
    print(f"\n{'Model':<{width}}  Weight  Against the mixture  Mean win rate")
    for name, row in zip(names, rows, strict=True):
        print(f"{name:<{width}}  {row['weight']:>6.1%}  {row['score']:>19.1%}  {row['mean_win_rate']:>13.1%}")


def _read_win_rates(source: str, cells: str, **reading: Any) -> WinRates:
    """`cells` says what a matrix or `win_rate` holds: "rates" from 0 to 1, "percents", or numbers of "wins"."""
    records = _records(source, **reading)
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
            raise ValueError(f"{source} holds single matches, to which `--cells` does not apply. Leave it out.")
        read = {"model_a", "model_b", "winner"} if "model_a" in found else {"winner", "loser"}
        for column in sorted(name for name in found - read if _COUNTS_OR_DRAWS.fullmatch(name.strip())):
            raise ValueError(
                f"{source} has the column {column!r}, but each row would count as one decided match. Write a row for "
                "each match, with `winner` as tie for a draw; or give pairs with a `win_rate`; or remove the column."
            )
        return _naming_unread(_from_matches(records), found - read)
    return _from_entries(_matrix_entries(list(records), source), cells, "a matrix of each row against each column")


def _naming_unread(table: WinRates, columns: set[str]) -> WinRates:
    note = f"; each row counts once, and the columns {brief(sorted(columns))} were not read" * bool(columns)
    return table._replace(description=table.description + note)


def _from_matches(records: Records) -> WinRates:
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
    description += f"; left out {skipped:,} of a model against itself" * bool(skipped)
    return WinRates(names, table / (table + table.T), description)


def _records(
    source: str, split: str | None, name: str | None, columns: Columns | None, encoding: str | None
) -> Records:
    columns = columns or {}
    if unknown := [ours for ours in columns if ours not in COLUMNS]:
        raise ValueError(f"`--dataset_columns` maps ours=yours, and {unknown} are not ours. Choose from {COLUMNS}.")
    names = ColumnNames({ours: ours for ours in COLUMNS if ours not in columns.values()} | dict(columns))
    found = locate(source, split, name, False, encoding)
    if isinstance(found, list):
        records = records_of(encodings_of(found, source, encoding), names)
    else:
        records = (((f"{source}, row", index), row) for index, row in enumerate(found))
    for place, row in records:
        try:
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
    return _tidy(str(value))


def _tidy(name: str) -> str:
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
    opponents = [spelling.get(label, spelling.get(label.casefold(), label)) for label in map(_tidy, header[1:])]
    if not models or Counter(opponents) != Counter(models):
        odd = (Counter(models) - Counter(opponents)) + (Counter(opponents) - Counter(models))
        hint = f" As a matrix, its rows and columns differ in {brief(list(odd))}." * bool({*models} & {*opponents})
        raise ValueError(f"{source} has the columns {brief(header)}.{hint} {_LAYOUTS}")
    for (place, row), model in zip(records, models, strict=True):
        for column, opponent in zip(header[1:], opponents, strict=True):
            yield place, model, opponent, row.get(column)


def _from_entries(entries: Iterator[tuple[Place, str, str, Any]], cells: str, description: str) -> WinRates:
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
    return WinRates(names, table, description)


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
