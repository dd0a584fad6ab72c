"""Equal sweeps on one seed, then three seeds of each contender's best setting."""

import argparse
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from _common import Results, mean_and_error
from _data import DATA_HELP
from matplotlib.figure import Figure

Run = dict[str, Any]
SEEDS = (0, 1, 2)
CORPORA = ("tinystories", "wikitext2")


def run_part(description: str | None, *parts: Callable[[argparse.Namespace], None]) -> None:
    """Run the part that the command line names."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=by_name)
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    parser.add_argument("--corpora", nargs="+", default=CORPORA, help="the names of the texts to pretrain on")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    by_name[args.part](args)


def best_of(results: Results, name: str, run: Callable[[float, int], Run], values: Iterable[float]) -> float:
    """The value whose first seed has the lowest tuning loss."""
    return min(values, key=lambda value: results.get(f"{name}|{value:.3g}|0", run, value, 0)["tuning"])


def sweep(results: Results, name: str, run: Callable[[float, int], Run], guess: float, trials: int = 3) -> float:
    """Try `trials` values a factor of 2 apart. From `guess` and its double, the grid grows on its better side."""
    values = [guess, 2 * guess]
    while len(values) < trials:
        best = values.index(best_of(results, name, run, values))
        values = [values[0] / 2, *values] if best < len(values) / 2 else [*values, 2 * values[-1]]
    return best_of(results, name, run, values)


def bracket(results: Results, name: str, run: Callable[[float, int], Run], guess: float, factor: float = 2) -> float:
    """The best value on a grid around `guess`, which grows until the best has a worse neighbour on each side."""
    while (best := best_of(results, name, run, [guess, guess / factor, guess * factor])) != guess:
        guess = best
    return best


def over_seeds(results: Results, name: str, run: Callable[[float, int], Run], value: float) -> list[Run]:
    return [results.get(f"{name}|{value:.3g}|{seed}", run, value, seed) for seed in SEEDS]


def column(runs: list[Run], key: str, form: str = ".3f") -> str:
    return mean_and_error([run[key] for run in runs], form)


def perplexity(runs: list[Run]) -> str:
    return mean_and_error([math.exp(run["loss"]) for run in runs], ".2f")


def mean_curve(runs: list[Run], key: str = "curve") -> list[tuple[float, float]]:
    return [(points[0][0], fmean(y for _, y in points)) for points in zip(*(run[key] for run in runs), strict=True)]


def draw(file: Path, panels: Mapping[tuple[str, str, str], Mapping[str, Sequence[Any]]], columns: int = 2) -> None:
    """Panels are keyed by title and axis labels, and hold each contender's (x, y) points."""
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5 * columns, 3.3 * rows + 0.6), layout="constrained")
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    handles = {}
    for number, ((title, x_label, y_label), curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel=x_label, ylabel=y_label)
        axes.set_xscale("log" if "bytes" in x_label else "linear")
        axes.grid(alpha=0.25)
        for name, points in curves.items():
            (handles[name],) = axes.plot(*zip(*points, strict=True), ".-", color=f"C{names.index(name)}")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=min(len(names), 4), frameon=False)
    figure.savefig(file, dpi=90)
    print(f"Drew {file}")
