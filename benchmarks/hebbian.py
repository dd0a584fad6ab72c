"""The Hebbian rule's rate and its winner's frequency beside the theory, and beside a counter and Oja's rule.

python benchmarks/hebbian.py

Each peer takes the best of four step sizes on one seed, and is measured on three others. The joint ranking has the
paper's settings and 40,000 steps, and the sequential one 6,000.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from _common import Results, print_table
from numpy.typing import NDArray

from hf_optim.solvers import hebbian
from hf_optim.solvers.hebbian import corner_distance

RATES, RUNS = np.array([10, 7.5, 5]), 1000
SHARES = RATES / RATES.sum()
STEP_SIZES = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.001)
EVENTS, GRID = (100, 300, 1000), (1e-4, 1e-3, 0.01, 0.1)
learn = partial(hebbian.learn, runs=RUNS, progress=False)
Winners = NDArray[np.intp]


def convergence(simplex: Any, ax: Any) -> None:
    step_size = 0.01
    result = learn(RATES, step_size=step_size)
    steps, paths = result.history["step"], result.history["probabilities"]
    curves = {
        "median run": np.median(corner_distance(paths), axis=1),
        "mean where input 0 wins": 2 * paths[:, result.winner == 0, 1:].sum(2).mean(1),
        "gradient flow": corner_distance(hebbian.flow(SHARES, step_size * steps)),
        "Theorem 2.4 (flow)": hebbian.flow_bound(SHARES, step_size * steps),
        "Theorem 2.2 (rule)": hebbian.learning_bound(SHARES, steps, step_size=step_size),
    }
    late = steps >= 1500
    print_table(
        ["distance", "at step 500", "1,000", "2,000", "late rate / step size"],
        (
            [
                name,
                *(f"{curve[steps == step][0]:.2g}" for step in (500, 1000, 2000)),
                f"{-np.polyfit(step_size * steps[late], np.log(curve[late]), 1)[0]:.3f}",
            ]
            for name, curve in curves.items()
        ),
    )
    hebbian.plot_simplex(result, ax=simplex).set_title("30 runs over the loss")
    result.plot(ax=ax).set_title("Step size 0.01")
    ax.lines[0].set_label("median run")
    for name, curve in list(curves.items())[2:]:
        ax.plot(steps, curve, "--", label=name)
    ax.legend(frameon=False)


def diffusion_estimate(step_size: float) -> float:
    """The chance that the first of two inputs wins, if r = ln(p₁/p₂) is a diffusion with the rule's moments.

    A step has the mean α·m and the variance α²·(1 − m² + 2/3), where m = tanh(r/2). The chance follows from the scale
    function, whose slope is exp(−∫ 2 · mean / variance).
    """
    r, width = np.linspace(-8, 8, 160_001, retstep=True)
    m = np.tanh(r / 2)
    potential = np.cumsum(2 * m / (step_size * (5 / 3 - m**2))) * width
    slope = np.exp(potential.min() - potential)
    return float(slope[r < np.log(RATES[0] / RATES[1])].sum() / slope.sum())


def share_won(rule: Callable[..., hebbian.HebbianResult], rates: Any, time: float, step_size: float) -> float:
    result = rule(rates, step_size=step_size, max_steps=round(time / step_size), runs=RUNS, progress=False)
    if np.mean(result.probabilities.max(1) > 0.9) < 0.95:
        raise RuntimeError("Many runs have no winner yet, and would count for the input that led at the start.")
    return float(np.mean(result.winner == 0))


def frequencies(results: Results, ax: Any) -> None:
    # A real trigger earns 1 − e^(−interval) rather than 1, so the spiking neuron takes longer to settle.
    rules: dict[str, Any] = {
        "2 inputs": (hebbian.learn, RATES[:2], 15),
        "3 inputs": (hebbian.learn, RATES, 15),
        "3 inputs, spiking": (hebbian.learn_from_spikes, RATES, 100),
    }
    shares = {}
    for name, rule in rules.items():
        tried = STEP_SIZES[:4] if "spiking" in name else STEP_SIZES
        shares[name] = [results.get(f"frequency/{name}/{size}", share_won, *rule, size) for size in tried]
        ax.semilogx(tried, shares[name], "o", label=name)
    sizes = np.geomspace(min(STEP_SIZES), max(STEP_SIZES))
    ax.plot(sizes, list(map(diffusion_estimate, sizes)), "C0--", label="2 inputs, predicted")
    ax.set(title="The fastest input wins", xlabel="step size", ylabel="share of runs")
    ax.legend(frameon=False)
    shares["2 inputs, predicted"] = list(map(diffusion_estimate, STEP_SIZES))
    print_table(["step size", *map(str, STEP_SIZES)], ([n, *(f"{v:.1%}" for v in row)] for n, row in shares.items()))


def by_rule(events: int, step_size: float, seed: int, **options: Any) -> Winners:
    """By the largest weight. The largest probability would use the rates, which its peers are not told."""
    return learn(RATES, step_size=step_size, max_steps=events, seed=seed, **options).weights.argmax(1)


def by_oja(events: int, step_size: float, seed: int) -> Winners:
    """The leading principal component of one-hot events is the most frequent input."""
    rng, weights = np.random.default_rng(seed), np.full((RUNS, len(RATES)), len(RATES) ** -0.5)
    for drawn in rng.choice(len(RATES), (events, RUNS), p=SHARES):
        x = np.eye(len(RATES))[drawn]
        y = (weights * x).sum(1, keepdims=True)
        weights += step_size * y * (x - y * weights)
    return weights.argmax(1)


def by_counting(events: int, step_size: float, seed: int) -> Winners:
    rng = np.random.default_rng(seed)
    return (rng.multinomial(events, SHARES, RUNS) + rng.random((RUNS, len(RATES)))).argmax(1)  # ties fall at random


def tuned_share(method: Callable[..., Winners], events: int) -> dict[str, float]:
    step_size = max(GRID, key=lambda size: np.mean(method(events, size, 0) == 0))
    shares = [np.mean(method(events, step_size, seed) == 0) for seed in (1, 2, 3)]
    return {"step_size": step_size, "share": float(np.mean(shares))}


def peers(results: Results) -> None:
    methods: dict[str, Callable[..., Winners]] = {
        "the rule": by_rule,
        "its mirror form": partial(by_rule, mirror=True),
        "the rule without noise": partial(by_rule, noise=0),
        "Oja's rule": by_oja,
        "a counter": by_counting,
    }
    print_table(
        ["right after events", *map(str, EVENTS)],
        [
            [name, *(f"{results.get(f'peers/{name}/{n}', tuned_share, method, n)['share']:.1%}" for n in EVENTS)]
            for name, method in methods.items()
        ],
    )


def ranking(options: dict[str, Any]) -> list[Any]:
    start = time.process_time()
    result = hebbian.rank(RATES, runs=RUNS, progress=False, **options)
    share = (result.order == np.arange(len(RATES))).all(1).mean()
    return [result.steps, f"{share:.1%}", f"{result.value.mean():.3f}", f"{time.process_time() - start:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    output = parser.parse_args().output
    results = Results(output / "hebbian.json", {"rates": RATES.tolist(), "runs": RUNS, "grid": GRID})
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
    convergence(axes[0], axes[1])
    frequencies(results, axes[2])
    figure.savefig(output / "hebbian.png", dpi=90)
    peers(results)
    rankings: dict[str, Any] = {
        "joint": {"method": "joint"},
        "sequential": {},
        "sequential, step size 0.001": {"step_size": 0.001, "max_steps": 40_000},
    }
    print_table(
        ["ranking", "steps", "whole order right", "mean error", "CPU seconds"],
        [[name, *results.get(f"ranking/{name}", ranking, options)] for name, options in rankings.items()],
    )


if __name__ == "__main__":
    main()
