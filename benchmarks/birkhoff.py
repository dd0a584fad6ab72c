"""The Birkhoff extension beside its peers, on assignments, tours, arc sets, trees and as a network's loss.

python benchmarks/birkhoff.py --data FOLDER    # which holds QAPLIB's .dat and .sln files, and TSPLIB's .tsp files

The instances are from QAPLIB (Burkard, Karisch and Rendl, 1997), of which `input_data/qap/real` in
https://github.com/luckyjackluo/BE-for-Combinatorial-Optimization has a copy, and from TSPLIB (Reinelt, 1991;
https://github.com/mastqe/tsplib). The manual's are chr12a, had12, nug12,
rou15, esc16a, els19, scr20, tai20b, bur26a, nug30, ste36a and lipa50a, and the tours of `OPTIMAL_TOURS`.

At equal time each method has 2n CPU seconds and one seed, and stops at the known optimum; the peers restart from random
points. The search reached lipa50a's optimum in its last two seconds, so another seed may miss it. Tours get 20,000
calls from the nearest-neighbour tour. Networks train for 500 steps, and are judged on 100 new instances.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import _permutation_peers as peers
import _permutation_tasks as tasks
import numpy as np
from _common import Results, mean_and_error, print_table
from matplotlib.figure import Figure

from hf_optim.solvers import birkhoff, common

SECONDS_PER_ITEM = 2.0
CALLS = (30, 100, 300, 1000, 3000)
SEEDS = range(3)
OPTIMAL_TOURS = {"gr17": 2085, "eil51": 426, "berlin52": 7542, "st70": 675, "kroA100": 21282, "ch150": 6528}
Instances = dict[str, tuple[birkhoff.QuadraticAssignment, float]]


def load_instances(folder: Path) -> Instances:
    """By size. A solution file holds n, the optimum and a permutation."""
    found = {
        file.stem: (birkhoff.read_qaplib(file.with_suffix(".dat")), float(file.read_text().split()[1]))
        for file in sorted(folder.glob("*.sln"))
    }
    if not found:
        sys.exit(f"error: {folder} holds no .sln file; --help says where to get them.")
    return dict(sorted(found.items(), key=lambda item: item[1][0].n))


def gap(value: Any, optimum: float) -> Any:
    return 100 * (np.asarray(value) / optimum - 1)


def ours_in_time(problem: Any, seconds: float, optimum: float, seed: int) -> list[Any]:
    limits: dict[str, Any] = {"max_evaluations": None, "max_seconds": seconds, "target": optimum}
    history = birkhoff.minimize(problem, problem.n, seed=seed, **limits).history
    return np.column_stack([history["seconds"], history["value"]]).tolist()


def ours_in_calls(f: Any, n: int, calls: int, seed: int, **options: Any) -> list[float]:
    """The best value after each call."""
    history = birkhoff.minimize(f, n, max_evaluations=calls, seed=seed, progress=False, **options).history
    return history["value"][history["step"].searchsorted(np.arange(calls) + 1, "right") - 1].tolist()


def equal_time(instances: Instances, results: Results, seeds: int) -> dict[str, Any]:
    """Returns each method's mean gap against the share of its time."""
    methods = {"birkhoff": ours_in_time, "two_opt": peers.two_opt, "faq": peers.faq}
    shares, cells, curves = np.logspace(-4, 0, 80), dict[str, list[str]](), {}
    for method, run in methods.items():
        gaps = []
        for name, (problem, optimum) in instances.items():
            limit = SECONDS_PER_ITEM * problem.n
            runs = (results.get(f"{method}/{name}/{s}", run, problem, limit, optimum, s) for s in range(seeds))
            traces = [np.array(trace).T for trace in runs]
            at = [values[(times.searchsorted(shares * limit, "right") - 1).clip(0)] for times, values in traces]
            gaps.append(gap(at, optimum).mean(0))
            seconds = np.mean([times[-1] for times, _ in traces])
            cells.setdefault(name, []).append(f"{gaps[-1][-1]:.3f}%" if gaps[-1][-1] else f"optimal in {seconds:.2g} s")
        curves[method] = shares, np.mean(gaps, 0)
        cells.setdefault("mean gap", []).append(f"{curves[method][1][-1]:.3f}%")
    print_table(("instance", *methods), [(name, *row) for name, row in cells.items()])
    return curves


def equal_calls(instances: Instances, results: Results) -> dict[str, Any]:
    """Returns each method's mean gap against the calls of f."""
    methods: dict[str, Callable[..., list[float]]] = {
        "birkhoff": ours_in_calls,
        "max_terms=2": partial(ours_in_calls, max_terms=2),
        "max_terms=5, step_size=0.01": partial(ours_in_calls, max_terms=5, step_size=0.01),
        "no gradient": partial(ours_in_calls, step_size=0),
        "hill climbing": peers.hill_climbing,
        "random search": peers.random_search,
    }

    def mean_gaps(run: Callable[..., list[float]], seed: int) -> list[float]:
        best = [gap(np.minimum.accumulate(run(f, f.n, CALLS[-1], seed)), optimum) for f, optimum in instances.values()]
        return np.mean(best, 0)[np.array(CALLS) - 1].tolist()

    gaps = {
        name: np.array([results.get(f"{name}/{s}", mean_gaps, run, s) for s in SEEDS]) for name, run in methods.items()
    }
    rows = [(name, *map(mean_and_error, each.T)) for name, each in gaps.items()]
    print_table(("mean gap (%) after calls", *map(str, CALLS)), rows)
    return {name: (CALLS, gaps[name].mean(0)) for name in ("birkhoff", "no gradient", "hill climbing", "random search")}


def tour_gaps(file: Path) -> dict[str, float]:
    problem = birkhoff.read_tsplib(file)
    start = peers.nearest_neighbour(problem.distances)
    lengths = {
        "nearest neighbour": problem(start),
        "birkhoff from it": birkhoff.minimize(problem, problem.n, start, progress=False).value,
        "segment reversals from it": problem(peers.reverse_segments(problem.distances, start)),
    }
    return {name: gap(length, OPTIMAL_TOURS[file.stem]) for name, length in lengths.items()}


def print_means(title: str, runs: list[dict[str, float]]) -> None:
    print_table((title, "mean"), [(name, f"{np.mean([run[name] for run in runs]):.2f}") for name in runs[0]])


def draw(in_time: dict[str, Any], in_calls: dict[str, Any], file: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    names = {"birkhoff": "Birkhoff", "two_opt": "2-opt, restarted", "faq": "FAQ, restarted"}
    panels = ((in_time, "Share of 2n seconds", "Equal time"), (in_calls, "Calls of f", "Equal calls"))
    for ax, (curves, label, title) in zip(figure.subplots(1, 2), panels, strict=True):
        for name, curve in curves.items():
            ax.loglog(*curve, label=names.get(name, name), linewidth=2.5 if name == "birkhoff" else 1.2)
        ax.set(xlabel=label, ylabel="Mean gap on QAPLIB (%)", title=title)
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter("{x:g}" if curves is in_calls else "")
        ax.legend(frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=1, help="of the timed runs, which take 15 CPU minutes for each")
    options = parser.parse_args()
    common.clock = time.process_time
    instances = load_instances(options.data)
    timed = Results(options.output / "birkhoff_qaplib.json", {"seconds_per_item": SECONDS_PER_ITEM})
    counted = Results(options.output / "birkhoff.json", {"calls": CALLS, "instances": list(instances)})
    draw(equal_time(instances, timed, options.seeds), equal_calls(instances, counted), options.output / "birkhoff.png")
    if files := [file for name in OPTIMAL_TOURS if (file := options.data / f"{name}.tsp").exists()]:
        print_means("tour's gap (%)", [counted.get(file.stem, tour_gaps, file) for file in files])
    for name, task in tasks.GENERATED.items():
        print_means(name, [counted.get(f"{name}/{seed}", task, seed) for seed in SEEDS])


if __name__ == "__main__":
    main()
