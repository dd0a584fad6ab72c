"""Cost-sensitive freeze-thaw search beside random search and Optuna, replayed on recorded learning curves.

Regret is the utility of the ideal single run less that of the search when it stops, as a percentage of the range from
that ideal down to the worst first segment at full cost. A peer stops by the paper's fixed rule (at an estimated regret
of 0.2), and again by its adaptive rule, for which the Gaussian process judges the peer's next configuration.

To save time, a sampler draws 250 futures instead of 1,000. A loss is scaled with soft bounds of 0 and the task's
typical first value. NMTLC's runs differ in length, so each is read as log perplexity at 20 even points. Optuna's
sampler and pruners have their defaults, and a suggestion goes to the nearest untried configuration.

--data is a folder with these files:

taskset_imdb_curves.npz  TaskSet (Metz et al., 2020), as extracted in github.com/releaunifreiburg/DyHPO: `valid_loss`
                         [12 tasks, 1000 settings of Adam, 51], `configs` [1000, 8], `config_names` and `task_names`.
nmtlc_runs.csv.gz        NMTLC (Zhang and Duh, 2024), from github.com/Este1le/hpo_nmt: a row for each `run`, with its
                         `corpus`, `basemodel` and settings.
nmtlc_curves.csv.gz      Its `run`, `checkpoint` and `perplexity`.
"""

import argparse
import time
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from _common import Results, mean_and_error, print_table
from _learning_curves import nmtlc, taskset
from _pruned_search import PEERS, peer_order

from hf_optim.tuning import Curves, CurveSampler, FreezeThaw, GaussianProcessSampler, Utility
from hf_optim.tuning.curves import Array
from hf_optim.tuning.freeze_thaw import acquisition, estimated_regret, segment_charges, stopping_threshold

# A quarter of the default, to shorten the replays with a sampler.
SAMPLES = 250
PENALTIES = {"0": 0.0, "1/16": 2**-4, "1/8": 2**-3, "1/4": 2**-2}
FIXED_THRESHOLD = 0.2
# All design choices were made on these tasks, and on no others.
DEVELOPMENT = {
    *("patch128_LSTM128_avg_bs64", "patch32_GRU64_avg_bs128", "patch32_LSTM128_bs128"),
    *("fr-en", "material-so-en", "ted-zh-en"),
}
OURS = ("pretrained", "gaussian_process", "gaussian_process+past", "transformer+past")

# By stopping rule, for each penalty: regret × 100 and the segments spent.
Outcomes = dict[str, list[tuple[float, int]]]


def outcome(task: Curves, utility: Utility, budget: int, scores: list[float]) -> tuple[float, int]:
    """Of a search that stopped after these `scores`."""
    ideal = utility(np.arange(1, task.scores.shape[1] + 1) / budget, task.scores).max()
    worst = utility(1.0, task.scores[:, 0]).min()
    return 100 * float((ideal - utility(len(scores) / budget, max(scores))) / (ideal - worst)), len(scores)


def replay_ours(task: Curves, budget: int, sampler: CurveSampler | None, seed: int) -> Outcomes:
    found = []
    options: dict[str, Any] = {
        "sampler": sampler,
        "initial_score": task.initial_score,
        "samples": SAMPLES,
        "seed": seed,
    }
    for utility in map(Utility, PENALTIES.values()):
        search = FreezeThaw(task.configs, task.scores.shape[1], budget, utility=utility, **options)
        curves = list(map(iter, task.scores))
        while (index := search.ask()) is not None:
            search.tell(index, next(curves[index]))
        found.append(outcome(task, utility, budget, [entry.score for entry in search.history]))
    return {"its own": found}


def replay_peer(task: Curves, budget: int, peer: str, seed: int) -> Outcomes:
    order, judge, length = peer_order(peer, task, budget, seed), GaussianProcessSampler(), task.scores.shape[1]
    segments = [order[:spent].count(index) for spent, index in enumerate(order)]
    scores = task.scores[order, segments].tolist()

    @cache
    def futures(spent: int) -> Array:
        seen = np.full_like(task.scores, np.nan)
        seen[order[:spent], segments[:spent]] = scores[:spent]
        forecast = judge.forecast(Curves(task.configs, seen, task.initial_score), np.array(order[:spent]))
        return forecast.sample(np.array([order[spent]]), SAMPLES, np.random.default_rng([seed, spent]))

    def adaptive(utility: Utility, spent: int) -> float:
        charges = segment_charges(utility, spent, budget, np.array([segments[spent]]), np.ones(1), length)
        return stopping_threshold(float(acquisition(futures(spent), max(scores[:spent]), charges)[1][0]))

    def stopped(utility: Utility, threshold: Callable[[Utility, int], float]) -> tuple[float, int]:
        utilities = utility(np.arange(1, len(scores) + 1) / budget, np.maximum.accumulate(scores))
        for spent in range(1, len(scores)):
            regret = estimated_regret(utilities[spent - 1], utilities[:spent].max(), float(utility(1.0, scores[0])))
            if regret > 0 and regret > threshold(utility, spent):
                return outcome(task, utility, budget, scores[:spent])
        return outcome(task, utility, budget, scores)

    rules = {"fixed": lambda *_: FIXED_THRESHOLD, "adaptive": adaptive}
    return {name: [stopped(Utility(penalty), rule) for penalty in PENALTIES.values()] for name, rule in rules.items()}


def shrunk(task: Curves, seed: int) -> Curves:
    """The size of `tune_freeze_thaw`'s default study: 64 configurations, of 5 segments each."""
    rows, stride = np.random.default_rng(seed).permutation(len(task.configs))[:64], task.scores.shape[1] // 5
    return Curves(task.configs[rows], task.scores[rows, stride - 1 :: stride], task.initial_score)


def sampler_of(searcher: str, past: list[Curves]) -> CurveSampler | None:
    if searcher == "transformer+past":
        from hf_optim.tuning import TransformerSampler

        return TransformerSampler.fit(past)
    return None if searcher == "pretrained" else GaussianProcessSampler(past if searcher.endswith("+past") else [])


def replay(tasks: dict[str, Curves], name: str, searcher: str, is_small: bool, seed: int) -> Outcomes:
    task, budget = (shrunk(tasks[name], seed), 40) if is_small else (tasks[name], 300)
    if searcher in PEERS:
        return replay_peer(task, budget, searcher, seed)
    return replay_ours(task, budget, sampler_of(searcher, [tasks[other] for other in tasks if other != name]), seed)


def table_rows(searcher: str, runs: list[list[Outcomes]]) -> list[list[Any]]:
    """`runs` is by seed and task. The standard error is over seeds."""
    rows = []
    for rule in runs[0][0]:
        table = np.array([[outcomes[rule] for outcomes in by_task] for by_task in runs]).mean(1)
        regrets, segments = table[..., 0], table[:, 1:, 1]
        costly = regrets[:, 1:].mean(1).tolist()
        overall = mean_and_error(costly) if len(costly) > 1 else f"{costly[0]:.1f}"
        rows.append([searcher, rule, *(f"{mean:.1f}" for mean in regrets.mean(0)), overall, f"{segments.mean():.0f}"])
    return rows


def print_speed(task: Curves) -> None:
    rows = []
    for searcher in OURS[:2]:
        search = FreezeThaw(task.configs, task.scores.shape[1], 300, sampler=sampler_of(searcher, []))
        curves, seconds = list(map(iter, task.scores)), []
        for _ in range(300):
            start = time.process_time()
            index = search.ask()
            seconds.append(time.process_time() - start)
            assert index is not None
            search.tell(index, next(curves[index]))
        rows.append([searcher, f"{1000 * np.median(seconds):.0f}", f"{1000 * max(seconds):.0f}"])
    print_table(["CPU milliseconds a decision", "Median", "Slowest"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["taskset", "nmtlc", "speed"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of the curves")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tasks", choices=["held-out", "development", "all"], default="held-out")
    parser.add_argument("--small", action="store_true", help="64 configurations of 5 segments, and a budget of 40")
    parser.add_argument(
        "--searchers",
        nargs="+",
        choices=[*OURS, *PEERS],
        default=[OURS[0], *PEERS],
        help="the past is the complete tables of all the other tasks, so it needs TaskSet at its full size",
    )
    args = parser.parse_args()
    if any(name.endswith("+past") for name in args.searchers) and (args.part != "taskset" or args.small):
        parser.error("a searcher with a past needs `taskset`, without --small")
    tasks = nmtlc(args.data) if args.part == "nmtlc" else taskset(args.data)
    if args.part == "speed":
        print_speed(list(tasks.values())[1])
        return
    suite = args.part + ("_small" if args.small else "")
    results = Results(args.output / f"freeze_thaw_{suite}.json", {"penalties": PENALTIES, "samples": SAMPLES})
    names = [name for name in tasks if args.tasks in ("all", "development" if name in DEVELOPMENT else "held-out")]
    rows = []
    for searcher in args.searchers:
        runs: list[list[Outcomes]] = [[] for _ in range(args.seeds)]
        for seed, name in product(range(args.seeds), names):
            runs[seed].append(results.get(f"{searcher}|{name}|{seed}", replay, tasks, name, searcher, args.small, seed))
        rows += table_rows(searcher, runs)
    print_table([suite, "Stopping rule", *PENALTIES, "Mean with a cost", "Segments"], rows)


if __name__ == "__main__":
    main()
