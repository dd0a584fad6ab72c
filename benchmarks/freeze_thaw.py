"""Cost-sensitive freeze-thaw search beside random search and Optuna, replayed on recorded learning curves.

taskset      regret with the Gaussian process and with the peers, each under both stopping rules
nmtlc        the same, on translation models
transformer  regret on half of TaskSet, with the transformer and the Gaussian process fitted to the other half
speed        seconds per decision with 1000 configurations
"""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from _common import Results, print_table
from _learning_curves import nmtlc, taskset
from _pruned_search import PEERS, peer_order

from hf_optim.tuning.curves import Array, Curves, CurveSampler
from hf_optim.tuning.freeze_thaw import FreezeThaw, acquisition, segment_charges, stopping_threshold
from hf_optim.tuning.gaussian_process import GaussianProcessSampler
from hf_optim.tuning.transformer import TransformerSampler
from hf_optim.tuning.utility import Utility
from hf_optim.utils.imports import require

BUDGET = 300
# A quarter of the default, to shorten the replays. `speed` uses the default.
SAMPLES = 250
PENALTIES = {"0": 0.0, "1/16": 2**-4, "1/8": 2**-3, "1/4": 2**-2}
RULES = ("fixed", "adaptive")
FIXED_THRESHOLD = 0.2
# The Gaussian process's priors were chosen on these tasks, and on no others.
DEVELOPMENT = {
    *("patch128_LSTM128_avg_bs64", "patch32_GRU64_avg_bs128", "patch32_LSTM128_bs128"),
    *("fr-en", "material-so-en", "ted-zh-en"),
}
DEFAULT, TRANSFER, TRANSFORMER = "Freeze-thaw, default", "Freeze-thaw, other tasks", "Freeze-thaw, transformer"

# By stopping rule, for each penalty: regret × 100 and the segments spent.
Outcomes = dict[str, list[tuple[float, float]]]


class Replay:
    """One search of a table. Stopping changes no earlier choice, so it runs on until both rules have stopped it."""

    def __init__(self, task: Curves, penalty: float, sampler: CurveSampler, seed: int) -> None:
        self._task, self.utility, segments = task, Utility(penalty), task.scores.shape[1]
        self.search = FreezeThaw(
            task.configs,
            segments,
            BUDGET,
            utility=self.utility,
            sampler=sampler,
            initial_score=task.initial_score,
            samples=SAMPLES,
            seed=seed,
        )
        self._ideal = self.utility(np.arange(1, segments + 1) / BUDGET, task.scores).max()
        self._worst = self.utility(1.0, task.scores[:, 0]).min()
        self.stops: dict[str, tuple[float, float]] = {}

    @property
    def over(self) -> bool:
        return len(self.stops) == len(RULES)

    def segment(self, index: int, chance: Callable[[], float]) -> None:
        regret = self.search._regret()
        if regret > FIXED_THRESHOLD:
            self._stop("fixed")
        if regret > 0 and "adaptive" not in self.stops and regret > stopping_threshold(chance()):
            self._stop("adaptive")
        self.search.tell(index, self._task.scores[index, self.search._done[index]])

    def finish(self) -> None:
        """The budget is spent or the pool used up, which ends the search under any rule that has not yet."""
        for rule in RULES:
            self._stop(rule)

    def _stop(self, rule: str) -> None:
        regret = (self._ideal - self.search.history[-1].utility) / (self._ideal - self._worst)
        self.stops.setdefault(rule, (100 * float(regret), self.search.spent))


def by_rule(replays: list[Replay]) -> Outcomes:
    for replay in replays:
        replay.finish()
    return {rule: [replay.stops[rule] for replay in replays] for rule in RULES}


def replay_ours(task: Curves, sampler: CurveSampler, seed: int) -> Outcomes:
    replays = [Replay(task, penalty, sampler, seed) for penalty in PENALTIES.values()]
    for replay in replays:
        while not replay.over and (proposal := replay.search._propose(np.zeros(len(task.configs), dtype=bool))):
            replay.segment(proposal[0], partial(float, proposal[1]))
    return by_rule(replays)


def replay_peer(task: Curves, peer: str, sampler: CurveSampler, seed: int) -> Outcomes:
    """The adaptive rule asks `sampler` how likely the peer's next configuration is to pay."""
    replays = [Replay(task, penalty, sampler, seed) for penalty in PENALTIES.values()]
    order, search = peer_order(peer, task, BUDGET, seed), replays[0].search

    @cache
    def futures(spent: int) -> Array:
        forecast = sampler.forecast(search.curves, np.array(order[:spent]))
        return forecast.sample(np.array([order[spent]]), SAMPLES, np.random.default_rng([seed, spent]))

    def chance(utility: Utility, spent: int) -> float:
        done = np.array([order[:spent].count(order[spent])])
        charges = segment_charges(utility, spent, BUDGET, done, np.ones(1), task.scores.shape[1])
        return float(acquisition(futures(spent), search._best_score, charges)[1][0])

    for spent, index in enumerate(order):
        # Backwards, so that `search`, which has no penalty and never stops early, is the last to see this segment.
        for replay in reversed(replays):
            if not replay.over:
                replay.segment(index, partial(chance, replay.utility, spent))
    return by_rule(replays)


def from_other_tasks(tasks: dict[str, Curves], name: str) -> GaussianProcessSampler:
    return GaussianProcessSampler(task for other, task in tasks.items() if other != name)


def from_even_tasks(tasks: dict[str, Curves], output: Path) -> dict[str, CurveSampler]:
    past = list(tasks.values())[::2]
    transformer = TransformerSampler.fit(past, checkpoint_path=output / "freeze_thaw_transformer.safetensors")
    return {TRANSFORMER: transformer, TRANSFER: GaussianProcessSampler(past)}


def replay_suite(results: Results, suite: str, tasks: dict[str, Curves], seeds: int) -> None:
    for seed in range(seeds):
        for name, task in tasks.items():
            samplers = {DEFAULT: GaussianProcessSampler()}
            if suite == "TaskSet":
                samplers[TRANSFER] = from_other_tasks(tasks, name)
            for searcher, sampler in samplers.items():
                results.get(f"{suite}|{searcher}|{name}|{seed}", replay_ours, task, sampler, seed)
            for peer in PEERS:
                judge = samplers.get(TRANSFER, samplers[DEFAULT])
                results.get(f"{suite}|{peer}|{name}|{seed}", replay_peer, task, peer, judge, seed)


def decision_seconds(task: Curves, sampler: CurveSampler) -> list[float]:
    search = FreezeThaw(task.configs, task.scores.shape[1], BUDGET, sampler=sampler, initial_score=task.initial_score)
    seconds = []
    for _ in range(BUDGET):
        start = time.process_time()
        index = search.ask()
        seconds.append(time.process_time() - start)
        assert index is not None
        search.tell(index, task.scores[index, search._done[index]])
    return seconds


def gather(runs: dict[str, Any], suite: str) -> dict[tuple[str, str], dict[str, Array]]:
    """(searcher, rule) -> task -> [seeds, penalties, (regret, segments)]."""
    found: dict[tuple[str, str], dict[str, list[Any]]] = {}
    for key, outcomes in runs.items():
        if key.startswith(f"{suite}|"):
            _, searcher, task, _ = key.split("|")
            for rule in RULES:
                found.setdefault((searcher, rule), {}).setdefault(task, []).append(outcomes[rule])
    return {row: {task: np.array(seeds) for task, seeds in tasks.items()} for row, tasks in sorted(found.items())}


def summary(tasks: dict[str, Array]) -> list[str]:
    regrets, segments = np.mean([seeds.mean(0) for seeds in tasks.values()], axis=0).T
    costly = {task: seeds[:, 1:, 0].mean(1) for task, seeds in tasks.items()}
    overall = f"{regrets[1:].mean():.1f}"
    if min(map(len, costly.values())) > 1:
        overall += f" ± {np.sqrt(sum(seeds.var(ddof=1) / len(seeds) for seeds in costly.values())) / len(costly):.1f}"
    held_out = np.mean([seeds.mean() for task, seeds in costly.items() if task not in DEVELOPMENT])
    return [*(f"{regret:.1f}" for regret in regrets), overall, f"{held_out:.1f}", f"{segments[1:].mean():.0f}"]


def report(runs: dict[str, Any], suite: str) -> None:
    rows = ([*row, *summary(outcomes)] for row, outcomes in gather(runs, suite).items())
    print_table([suite, "Rule", *PENALTIES, "Mean with a cost", "Held out", "Segments"], rows)


def draw(runs: dict[str, Any], file: Path) -> None:
    pyplot = require("matplotlib.pyplot", extra="plot", purpose="Drawing the regrets")
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
    colours = {name: f"C{number}" for number, name in enumerate((DEFAULT, TRANSFER, *PEERS))}
    for panel, suite in zip(panels, ("TaskSet", "NMTLC"), strict=True):
        for (searcher, rule), tasks in gather(runs, suite).items():
            regrets = np.mean([seeds.mean(0)[:, 0] for seeds in tasks.values()], axis=0)
            style, label = ("-o", searcher) if rule == "adaptive" else (":", None)
            panel.plot(list(PENALTIES), regrets, style, color=colours[searcher], label=label, markersize=4)
        panel.set(title=suite, xlabel="cost penalty", ylabel="regret × 100", ylim=(0, None))
    title = "Solid: the adaptive stopping rule. Dotted: the fixed one."
    legend = max((panel.get_legend_handles_labels() for panel in panels), key=lambda found: len(found[0]))
    figure.legend(*legend, loc="outside lower center", ncols=3, title=title, frameon=False)
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["taskset", "nmtlc", "transformer", "speed"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of the curves; see docs/freeze-thaw.md")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", type=int, default=6, help="how many of the six odd tasks the transformer searches")
    args = parser.parse_args()
    results = Results(args.output / "freeze_thaw.json", {"budget": BUDGET, "penalties": PENALTIES, "samples": SAMPLES})
    tasks = taskset(args.data)

    if args.part == "speed":
        name, task = list(tasks.items())[1]
        samplers: dict[str, CurveSampler] = {DEFAULT: GaussianProcessSampler(), TRANSFER: from_other_tasks(tasks, name)}
        samplers[TRANSFORMER] = from_even_tasks(tasks, args.output)[TRANSFORMER]
        times = {key: results.get(f"speed|{key}", decision_seconds, task, value) for key, value in samplers.items()}
        rows = ([key, f"{np.median(seconds):.3f}", f"{max(seconds):.3f}"] for key, seconds in times.items())
        print_table(["CPU seconds a decision", "Median", "Slowest"], rows)
        return
    if args.part != "transformer":
        suite, tasks = ("TaskSet", tasks) if args.part == "taskset" else ("NMTLC", nmtlc(args.data))
        replay_suite(results, suite, tasks, args.seeds)
        report(results.runs, suite)
        draw(results.runs, args.output / "freeze_thaw.png")
        return
    samplers = from_even_tasks(tasks, args.output)
    for seed, (name, task) in product(range(args.seeds), list(tasks.items())[1::2][: args.tasks]):
        for searcher, sampler in samplers.items():
            results.get(f"Odd tasks|{searcher}|{name}|{seed}", replay_ours, task, sampler, seed)
        results.get(f"Odd tasks|{PEERS[1]}|{name}|{seed}", replay_peer, task, PEERS[1], samplers[TRANSFER], seed)
    report(results.runs, "Odd tasks")


if __name__ == "__main__":
    main()
