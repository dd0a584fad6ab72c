"""Reduction mappings beside joint training. Seconds are those of one processor thread.

example  the paper's quadratic under its three mappings, and a small tanh network with its head eliminated
encoder  steps and seconds to a given training loss on SST-2, beside joint AdamW; and the picture

Each rate is the best of four on a seed of its own, and of more where the largest won. The encoder trains on phrases of
up to 12 tokens, in batches of 16, at a constant rate and without dropout. The solves count towards its seconds.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from _common import Results, mean_and_error, print_table
from _exact_head import CONTENDERS, SETTINGS, fine_tune
from _sweep import run_part
from matplotlib.figure import Figure
from torch import Tensor

from hf_optim.solvers import common
from hf_optim.solvers.reduction import curvature, head_loss, minimize, solve_head

MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "x": lambda x: x,
    "0": torch.zeros_like,
    "x + 2 sin x": lambda x: x + 2 * x.sin(),
}
ENCODER_RATES = (2e-5, 6e-5, 2e-4, 6e-4)
NETWORK_RATES = (0.01, 0.03, 0.1, 0.3)
NETWORK_STEPS = 1500
# The step, the seconds so far, and the loss.
Curve = Sequence[Sequence[float]]


def quadratic(x: Any, u: Any) -> Any:
    return x**2 + 2 * (u - x) ** 2


def cost(curve: Curve, target: float) -> tuple[float, float]:
    """The steps and seconds at which the loss reaches `target`, interpolated in its logarithm; infinite if never."""
    for before, after in zip([curve[0], *curve], curve, strict=False):
        if after[2] <= target:
            share = 0 if before is after else math.log(before[2] / target) / math.log(before[2] / after[2])
            return before[0] + share * (after[0] - before[0]), before[1] + share * (after[1] - before[1])
    return math.inf, math.inf


def best_rate(rates: Sequence[float], curve_at: Callable[[float], Curve], target: float) -> float:
    """By the fewest steps, then by the last loss. The grid grows for as long as its largest rate wins."""
    best = min(rates, key=lambda rate: (cost(curve := curve_at(rate), target)[0], curve[-1][2]))
    return best if best < rates[-1] else best_rate([*rates, float(f"{3.3 * best:.0e}")], curve_at, target)


class Network:
    """A 3-4-2 tanh network that fits 60 noisy outputs of another. The target is the loss at the other's first layer."""

    def __init__(self, seed: int) -> None:
        normal = partial(torch.randn, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        self.inputs, self.teacher, self.init = normal(60, 3), normal(3, 4), normal(3, 4) / 3**0.5
        self.targets = self.features(self.teacher) @ normal(4, 2) + 0.1 * normal(60, 2)
        self.head = {"weight": normal(2, 4) / 2, "bias": torch.zeros(2).double()}
        self.target = self.f(self.teacher, self.mapping(self.teacher)).item()

    def features(self, x: Tensor) -> Tensor:
        return (self.inputs @ x).tanh()

    def f(self, x: Tensor, head: dict[str, Tensor]) -> Tensor:
        return head_loss(self.features(x), head, self.targets) + 1e-3 / 2 * x.square().sum()

    def mapping(self, x: Tensor) -> dict[str, Tensor]:
        return solve_head(self.features(x), self.targets)

    def descend(self, name: str) -> Curve:
        """In rounds, so as to stop soon after the target."""
        problem: tuple[Any, Any, Any] = self.f, self.mapping, self.init
        if name.startswith("Joint"):
            problem = lambda both, _: self.f(both["x"], both), lambda _: torch.zeros(1), {"x": self.init, **self.head}
        (f, mapping, x), curve = problem, [(0.0, 0.0, math.inf)]
        method = "cg" if name.endswith("in R") else "gradient"
        while curve[-1][2] > self.target and curve[-1][0] < NETWORK_STEPS:
            result = minimize(f, mapping, x, method=method, max_steps=50, progress=False)
            x, (steps, seconds, _), history = result.x, curve.pop(), result.history
            times = seconds + history["step"] * result.seconds / result.steps
            curve += zip((steps + history["step"]).tolist(), times.tolist(), history["value"].tolist(), strict=True)
            if result.stop_reason != "max_steps":
                break
        return curve

    def adamw(self, lr: float) -> Curve:
        weights = {name: value.clone().requires_grad_() for name, value in {"x": self.init, **self.head}.items()}
        optimizer = torch.optim.AdamW(weights.values(), lr, weight_decay=0.0, fused=True)
        start, curve = time.process_time(), []
        for step in range(NETWORK_STEPS + 1):
            loss = self.f(weights["x"], weights)
            curve.append((step, time.process_time() - start, loss.item()))
            if loss <= self.target:
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return curve

    def condition_numbers(self) -> list[float]:
        """At the minimum next to the teacher."""
        x = minimize(self.f, self.mapping, self.teacher, method="gradient", tolerance=1e-4, progress=False).x
        return [spectrum.condition_number for spectrum in vars(curvature(self.f, self.mapping, x)).values()]


def example(args: argparse.Namespace) -> None:
    rows: list[list[Any]] = []
    for name, mapping in MAPPINGS.items():
        spectra = vars(curvature(quadratic, mapping, 0.0)).values()
        rows.append([name, *(f"{spectrum.largest:.4g}" for spectrum in spectra)])
    print_table(["Ψ(x)", "β of f", "β of F", "β of F in R"], rows)

    results, seeds = Results(args.output / "reduction_network.json", {"steps": NETWORK_STEPS}), range(1, 6)
    numbers = [results.get(f"curvature|{seed}", Network(seed).condition_numbers) for seed in seeds]
    print_table(["Condition number: joint", "reduced", "reduced, in R"], np.round(numbers).astype(int))
    tuning = Network(0)
    lr = best_rate(NETWORK_RATES, lambda lr: results.get(f"AdamW|{lr}|0", tuning.adamw, lr), tuning.target)
    rows = []
    for name in ("Reduced descent", "Reduced descent in R", "Joint descent", f"Joint AdamW, rate {lr}"):
        costs = []
        for seed in seeds:
            network = Network(seed)
            run = partial(network.adamw, lr) if "AdamW" in name else partial(network.descend, name)
            costs.append(cost(results.get(f"{name}|{seed}", run), network.target))
        steps, seconds = zip(*costs, strict=True)
        rows.append([name, sum(map(math.isfinite, steps)), f"{median(steps):.0f}", f"{median(seconds):.2f}"])
    print_table(["Method", f"Arrived, of {len(seeds)}", "Median steps", "Median seconds"], rows)


def encoder(args: argparse.Namespace) -> None:
    results, target, rows, curves = Results(args.output / "reduction.json", SETTINGS), SETTINGS["target"], [], {}

    def run(name: str, lr: float, seed: int = 0) -> Any:
        return results.get(f"{name}|{lr}|{seed}", fine_tune, args.data, name, lr, seed)

    for name in CONTENDERS:
        lr = best_rate(ENCODER_RATES, lambda lr, name=name: run(name, lr)["curve"], target)  # type: ignore[misc]
        runs = [run(name, lr, seed) for seed in (1, 2, 3)]
        curves[name] = [each["curve"] for each in runs]
        steps, seconds = zip(*(cost(curve, target) for curve in curves[name]), strict=True)
        losses, accuracies = zip(*(each["held_out"] for each in runs), strict=True)
        each_seed = ", ".join(f"{count:.0f}" for count in steps)
        held_out = mean_and_error(losses, ".2f"), mean_and_error([100 * value for value in accuracies])
        rows.append([name, f"{lr:g}", f"{fmean(steps):.0f} ({each_seed})", f"{fmean(seconds):.1f}", *held_out])
    print_table(["Method", "Rate", "Steps", "Seconds", "Held-out loss", "Held-out accuracy, %"], rows)
    draw(curves).savefig(args.output / "reduction.png", dpi=68)


def draw(curves: dict[str, list[Curve]]) -> Figure:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    plane, *panels = figure.subplots(1, 3)
    xs = torch.linspace(-2, 2, 200).double()
    plane.contour(xs, xs, quadratic(xs, xs[:, None]), np.geomspace(0.1, 20, 7), colors="lightgrey", linewidths=0.8)
    for (name, mapping), style in zip(MAPPINGS.items(), ("-", "--", ":"), strict=True):
        found = curvature(quadratic, mapping, 0.0)
        label = f"Ψ = {name}: β = {found.reduced.largest:.3g}, in R {found.preconditioned.largest:.3g}"
        plane.plot(xs, mapping(xs), style, color="black", label=label)
    plane.set(title=f"x² + 2(u − x)², with β = {found.joint.largest:.3g}", xlabel="x", ylabel="u", ylim=(-2, 2))
    plane.legend(loc="lower right", fontsize="small")
    for column, (axes, unit) in enumerate(zip(panels, ("step", "processor seconds"), strict=True)):
        for number, (name, own) in enumerate(curves.items()):
            for seed, curve in enumerate(map(np.array, own)):
                axes.plot(curve[:, column], curve[:, 2], f"C{number}", linewidth=1, label=None if seed else name)
        axes.axhline(SETTINGS["target"], color="grey", linestyle=":")
        axes.set(title="MiniLM on SST-2, three seeds", xlabel=unit, ylabel="training loss", yscale="log")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


if __name__ == "__main__":
    torch.set_num_threads(1)
    common.clock = time.process_time
    run_part(__doc__, example, encoder)
