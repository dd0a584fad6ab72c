"""MaxUCB beside searches of the combined space, replayed on Oboe's table of cross-validated errors.

python benchmarks/max_ucb.py --data FOLDER    # which holds oboe_cash_table.npz
"""

import argparse
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from _common import Results, print_table
from numpy.typing import NDArray
from scipy.stats import binomtest

from hf_optim.tuning import Arm, MaxUCB, Study
from hf_optim.tuning.arms import ArmSearch
from hf_optim.tuning.recorder import recording

PULLS, SMALLEST_CLASS = 30, 28
# For each model class, the error of each of its configurations.
Table = Mapping[str, dict[tuple[tuple[str, Any], ...], float]]
Policy = Callable[[Table, int], float]


def load_tables(file: Path) -> list[Table]:
    stored = np.load(file, allow_pickle=False)
    classes, configs = stored["algorithm"], [tuple(sorted(json.loads(h).items())) for h in stored["hyperparameters"]]
    names = [
        str(name) for name, size in zip(*np.unique(classes, return_counts=True), strict=True) if size >= SMALLEST_CLASS
    ]
    return [
        {name: {configs[i]: float(errors[i]) for i in np.flatnonzero(classes == name)} for name in names}
        for errors in stored["error"]
    ]


def space_of(configs: Mapping[Any, float]) -> dict[str, list[Any]]:
    """Each parameter's values, in order. They form a full grid."""
    names = dict(next(iter(configs)))
    return {name: sorted({dict(c)[name] for c in configs}, key=lambda v: (str(type(v)), v or 0)) for name in names}


def max_ucb_random(table: Table, seed: int) -> float:
    rng, bandit = np.random.default_rng(seed), MaxUCB(len(table))
    queues = [list(rng.permutation(list(errors.values()))) for errors in table.values()]
    for _ in range(PULLS):
        bandit.tell(arm := bandit.ask(), -queues[arm].pop())
        if not queues[arm]:
            bandit.retire(arm)
    assert bandit.best is not None
    return -bandit.best[1]


def max_ucb_tpe(table: Table, seed: int) -> float:
    """The search that `tune_max_ucb` and `MaxUCBSearchCV` run by default."""
    ordered = {name: ranked(space_of(errors)) for name, errors in table.items()}
    search = ArmSearch({name: Arm(None, space) for name, space in ordered.items()}, PULLS, 0.5, 0, seed)
    with recording(Study({"metric": "error", "greater_is_better": False}), None, PULLS, "trials", False) as recorder:
        study = search.run(recorder, lambda arm, ranks, _: (error_at(table[arm], ranks), None), lambda error: -error)
    return min(seen.value for seen in study.observations if seen.value is not None)


def ranked(space: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Long lists as ranges of ranks, so that TPE knows which values are neighbours."""
    kinds = optuna.distributions
    return {
        name: kinds.IntDistribution(0, len(values) - 1) if len(values) > 2 else kinds.CategoricalDistribution((0, 1))
        for name, values in space.items()
    }


def error_at(errors: Mapping[Any, float], ranks: Mapping[str, int]) -> float:
    return errors[tuple((name, values[ranks[name]]) for name, values in space_of(errors).items())]


def combined_random(table: Table, seed: int) -> float:
    errors = [error for configs in table.values() for error in configs.values()]
    return float(np.random.default_rng(seed).choice(errors, PULLS, replace=False).min())


def combined_tpe(table: Table, seed: int) -> float:
    """A repeated configuration is free, up to twice the budget in all; what is then left is spent at random."""
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    seen: dict[Any, float] = {}
    spaces = {name: ranked(space_of(errors)) for name, errors in table.items()}
    while len(seen) < PULLS:
        if len(study.get_trials(deepcopy=False)) == 2 * PULLS:
            study.sampler = optuna.samplers.RandomSampler(seed)
        trial = study.ask()
        arm = trial.suggest_categorical("class", list(table))
        ranks = {name: _suggest(trial, f"{arm}.{name}", entry) for name, entry in spaces[arm].items()}
        seen[arm, *ranks.values()] = error_at(table[arm], ranks)
        study.tell(trial, seen[arm, *ranks.values()])
    return min(seen.values())


def _suggest(trial: Any, name: str, entry: Any) -> int:
    if hasattr(entry, "choices"):
        return trial.suggest_categorical(name, entry.choices)
    return trial.suggest_int(name, entry.low, entry.high)


def gaps(policy: Policy, tables: list[Table], repeat: int) -> list[float]:
    """In percentage points above each data set's best error."""
    best = [min(min(errors.values()) for errors in table.values()) for table in tables]
    return [100 * (policy(table, 1000 * repeat + task) - best[task]) for task, table in enumerate(tables)]


def record(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> tuple[int, int, int]:
    """Wins, ties and losses over the data sets."""
    ties = np.isclose(ours, theirs, rtol=0, atol=1e-4)
    return int((~ties & (ours < theirs)).sum()), int(ties.sum()), int((~ties & (ours > theirs)).sum())


def sign_test(wins: int, ties: int, losses: int) -> float:
    """One-sided, with half of the ties given to each side, as in the paper."""
    return float(binomtest(wins + ties // 2, wins + losses + 2 * (ties // 2), alternative="greater").pvalue)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--repeats", type=int, default=8)
    parser.add_argument("--tpe_repeats", type=int, default=2, help="TPE takes minutes for each")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tables = load_tables(options.data / "oboe_cash_table.npz")
    results = Results(options.output / "max_ucb.json", {"pulls": PULLS, "tasks": len(tables)})
    names = {
        max_ucb_random: "MaxUCB, random inside",
        max_ucb_tpe: "MaxUCB, TPE inside",
        combined_random: "combined random search",
        combined_tpe: "combined TPE",
    }

    def mean_gaps(policy: Policy, repeats: int) -> NDArray[np.float64]:
        run = partial(gaps, policy, tables)
        return np.mean([results.get(f"{policy.__name__}/{repeat}", run, repeat) for repeat in range(repeats)], axis=0)

    rows = []
    for ours, theirs in ((a, b) for a in (max_ucb_random, max_ucb_tpe) for b in (combined_random, combined_tpe)):
        repeats = options.tpe_repeats if ours is max_ucb_tpe or theirs is combined_tpe else options.repeats
        both = mean_gaps(ours, repeats), mean_gaps(theirs, repeats)
        counts = record(*both)
        figures = (*(f"{gap.mean():.2f}" for gap in both), "/".join(map(str, counts)), f"{sign_test(*counts):.1g}")
        rows.append((names[ours], names[theirs], repeats, *figures))
    print_table(("ours", "peer", "repeats", "our gap", "its gap", "wins/ties/losses", "p"), rows)


if __name__ == "__main__":
    main()
