"""MaxUCB beside searches of the combined space, replayed on Oboe's table of cross-validated errors.

The defaults were chosen on the even rows of the table (`--tasks development`). The odd rows are the ones to report.
The arms are the five model classes that have at least 28 configurations.

`oboe_cash_table.npz` holds the default matrices of github.com/udellgroup/oboe (Yang, Akimoto, Kim and Udell, 2019):
`error` [418 data sets, 219 models], and each model's `algorithm` and `hyperparameters` (as JSON).
"""

import argparse
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from _common import Results, mean_and_error, print_table
from numpy.typing import NDArray
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from scipy.stats import binomtest

from hf_optim.tuning import MaxUCB
from hf_optim.tuning.arm_sampler import ArmSampler

SMALLEST_CLASS, REDRAWS = 28, 5
# For each model class, the error of each configuration. A configuration is the ranks of its parameters' values.
Table = Mapping[str, dict[tuple[int, ...], float]]
# From a table, a number of trials and a seed to the lowest error found, and its class.
Policy = Callable[[Table, int, int], tuple[float, str]]


def load_tables(file: Path) -> list[Table]:
    stored = np.load(file, allow_pickle=False)
    columns = {}
    for name, size in zip(*np.unique(stored["algorithm"], return_counts=True), strict=True):
        if size >= SMALLEST_CLASS:
            members = np.flatnonzero(stored["algorithm"] == name)
            configs = [json.loads(text) for text in stored["hyperparameters"][members]]
            columns[str(name)] = dict(zip(as_ranks(configs), members, strict=True))
    return [
        {name: {ranks: float(errors[column]) for ranks, column in grid.items()} for name, grid in columns.items()}
        for errors in stored["error"]
    ]


def as_ranks(configs: list[dict[str, Any]]) -> list[tuple[int, ...]]:
    """Ranks tell every tuner which values are neighbours. Each class's configurations form a full grid."""
    axes = {key: sorted({c[key] for c in configs}, key=lambda v: (str(type(v)), v or 0)) for key in sorted(configs[0])}
    return [tuple(values.index(config[key]) for key, values in axes.items()) for config in configs]


def suggest(trial: optuna.Trial, name: str, table: Table) -> tuple[int, ...]:
    return tuple(
        trial.suggest_int(f"{name}.{axis}", 0, top) if top > 1 else trial.suggest_categorical(f"{name}.{axis}", (0, 1))
        for axis, top in enumerate(max(table[name]))
    )


def max_ucb(
    table: Table, trials: int, seed: int, sampler: Callable[[int], BaseSampler] = ArmSampler, **options: Any
) -> tuple[float, str]:
    """A repeated configuration is drawn again, and at random if the tuner insists."""
    names, bandit = list(table), MaxUCB(len(table), **options)
    studies = [optuna.create_study(sampler=sampler(seed * len(names) + arm)) for arm in range(len(names))]
    untried = [dict(errors) for errors in table.values()]
    for _ in range(trials):
        arm = bandit.ask()
        study, tuner, draws = studies[arm], studies[arm].sampler, 0
        while (ranks := suggest(trial := study.ask(), names[arm], table)) not in untried[arm]:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
            draws += 1
            if draws == REDRAWS:
                study.sampler = RandomSampler(seed + trial.number)
        study.sampler, error = tuner, untried[arm].pop(ranks)
        study.tell(trial, error)
        bandit.tell(arm, -error)
        if not untried[arm]:
            bandit.retire(arm)
    assert bandit.best is not None
    return -bandit.best[1], names[bandit.best[0]]


def combined_random(table: Table, trials: int, seed: int) -> tuple[float, str]:
    errors = [(error, name) for name, configs in table.items() for error in configs.values()]
    return min(errors[index] for index in np.random.default_rng(seed).choice(len(errors), trials, replace=False))


def combined_tpe(table: Table, trials: int, seed: int) -> tuple[float, str]:
    """A repeated configuration is free, up to twice the budget in all; what is then left is spent at random."""
    study = optuna.create_study(sampler=TPESampler(seed=seed))
    seen: dict[tuple[str, tuple[int, ...]], float] = {}
    while len(seen) < trials:
        if len(study.get_trials(deepcopy=False)) == 2 * trials:
            study.sampler = RandomSampler(seed)
        trial = study.ask()
        name = trial.suggest_categorical("class", list(table))
        ranks = suggest(trial, name, table)
        seen[name, ranks] = table[name][ranks]
        study.tell(trial, seen[name, ranks])
    return min((error, name) for (name, _), error in seen.items())


PEER = "One TPE search"
POLICIES: dict[str, Policy] = {
    "MaxUCB, default": max_ucb,
    PEER: combined_tpe,
    "One random search": combined_random,
    "MaxUCB, paper's rule, TPE inside": partial(
        max_ucb, sampler=lambda seed: TPESampler(seed=seed, n_startup_trials=4), min_trials=1
    ),
    "MaxUCB, paper's rule, our tuner inside": partial(max_ucb, min_trials=1),
}


def gaps(policy: Policy, tables: list[Table], trials: int, repeat: int) -> list[tuple[float, float]]:
    """Percentage points above each data set's best error, and those of them that the winner's class could not avoid."""
    found = []
    for task, table in enumerate(tables):
        error, name = policy(table, trials, 1000 * repeat + task)
        best = min(min(errors.values()) for errors in table.values())
        found.append((100 * (error - best), 100 * (min(table[name].values()) - best)))
    return found


def record(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> tuple[int, int, int]:
    """Wins, ties and losses over the data sets."""
    ties = np.isclose(ours, theirs, rtol=0, atol=1e-4)
    return int((~ties & (ours < theirs)).sum()), int(ties.sum()), int((~ties & (ours > theirs)).sum())


def sign_test(wins: int, ties: int, losses: int) -> float:
    """One-sided, with half of the ties given to each side, as in the paper."""
    return float(binomtest(wins + ties // 2, wins + losses + 2 * (ties // 2), alternative="greater").pvalue)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of oboe_cash_table.npz")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--tasks", choices=["reported", "development"], default="reported")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tables = load_tables(args.data / "oboe_cash_table.npz")[args.tasks == "reported" :: 2]
    results = Results(args.output / f"max_ucb_{args.tasks}.json", {"trials": args.trials, "tasks": len(tables)})

    found = {}  # [seeds, tasks, (gap, its part from the wrong class)]
    for name, policy in POLICIES.items():
        run = partial(gaps, policy, tables, args.trials)
        found[name] = np.array([results.get(f"{name}|{seed}", run, seed) for seed in range(args.seeds)])
    rows = []
    for name, runs in found.items():
        counts = record(runs[..., 0].mean(0), found[PEER][..., 0].mean(0))
        gap, wrong_class = mean_and_error(runs[..., 0].mean(1).tolist(), ".2f"), f"{runs[..., 1].mean():.2f}"
        rows.append((name, gap, wrong_class, " / ".join(map(str, counts)), f"{sign_test(*counts):.1g}"))
    print_table(("Search", "Gap", "From the wrong class", "Wins / ties / losses against TPE", "p"), rows)


if __name__ == "__main__":
    main()
