"""The paper's robust multi-task problem on Yeast: labels 1 to 7 are the objective, and 8 to 14 the constraint."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import cooper
import numpy as np
import torch
from _common import Results, mean_and_error, print_table
from torch import Tensor

from hf_optim.solvers import sip

SETTINGS: dict[str, Any] = {"hidden": 16, "regularization": 1e-3, "steps": 300, "limit_steps": 200, "limit_rate": 0.3}
TOLERANCE = 0.01
_RATES = (0.1, 0.3, 1.0)
_SEEDS = (1, 2, 3)  # seed 0 tunes

Point = dict[str, Tensor]


class _Problem:
    def __init__(self, file: Path, seed: int) -> None:
        table = torch.tensor(np.loadtxt(file, delimiter=",", skiprows=1), dtype=torch.float32)
        features, self._labels = table[:, :-14], table[:, -14:].chunk(2, 1)
        self._features = (features - features.mean(0)) / features.std(0)
        generator, width = torch.Generator().manual_seed(seed), SETTINGS["hidden"]
        self._init: Point = {}
        for name, inputs, outputs in (("hidden", features.shape[1], width), ("0", width, 7), ("1", width, 7)):
            self._init[name] = torch.randn(inputs, outputs, generator=generator) / inputs**0.5
            self._init[f"{name}.bias"] = torch.zeros(outputs)
        # As in the paper, the limit is what the constraint's task reaches alone after a while.
        x = self.start()
        alone = torch.optim.SGD(x.values(), SETTINGS["limit_rate"])
        for _ in range(SETTINGS["limit_steps"]):
            alone.zero_grad()
            self.robust(x, 1)[0].backward()
            alone.step()
        self.limit = self.robust(x, 1)[0].item()

    def start(self) -> Point:
        return {name: part.clone().requires_grad_() for name, part in self._init.items()}

    def losses(self, x: Point, *tasks: int) -> list[Tensor]:
        hidden = (self._features @ x["hidden"] + x["hidden.bias"]).tanh()
        entropy = partial(torch.nn.functional.binary_cross_entropy_with_logits, reduction="none")
        return [entropy(hidden @ x[f"{task}"] + x[f"{task}.bias"], self._labels[task]).mean(1) for task in tasks]

    def robust(self, x: Point, *tasks: int) -> list[Tensor]:
        return [sip.robust_loss(losses, SETTINGS["regularization"]) for losses in self.losses(x, *tasks)]


_problem = cache(_Problem)


def _barrier(kind: str, problem: _Problem, rate: float, speed: float) -> Point:
    result = sip.minimize(
        lambda x: problem.robust(x, 0)[0],
        lambda x: problem.robust(x, 1)[0] - problem.limit,
        problem.start(),
        step_size=rate,
        barrier=kind,
        speed=speed,
        max_steps=SETTINGS["steps"],
        progress=False,
    )
    return result.last_x


def _weighted(problem: _Problem, rate: float, weight: float) -> Point:
    x = problem.start()
    optimizer = torch.optim.SGD(x.values(), rate / weight)
    for _ in range(SETTINGS["steps"]):
        optimizer.zero_grad()
        first, second = problem.robust(x, 0, 1)
        (first + weight * second).backward()
        optimizer.step()
    return x


class _Lagrangian(cooper.ConstrainedMinimizationProblem):
    def __init__(self, problem: _Problem) -> None:
        super().__init__()
        multiplier = cooper.multipliers.DenseMultiplier(num_constraints=1)
        self.kept = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=multiplier)
        self._problem = problem

    def compute_cmp_state(self, x: Point) -> Any:
        first, second = self._problem.robust(x, 0, 1)
        state = cooper.ConstraintState(violation=(second - self._problem.limit)[None])
        return cooper.CMPState(loss=first, observed_constraints={self.kept: state})


def _cooper(primal: Any, problem: _Problem, rate: float, dual_rate: float) -> Point:
    x, lagrangian = problem.start(), _Lagrangian(problem)
    dual = torch.optim.SGD(lagrangian.dual_parameters(), dual_rate, maximize=True)
    optimizer = cooper.optim.SimultaneousOptimizer(lagrangian, primal(x.values(), rate), dual)
    for _ in range(SETTINGS["steps"]):
        optimizer.roll({"x": x})
    return x


# A setting is a step size, and the speed, the dual step size or the weight.
_METHODS: dict[str, tuple[Callable[..., Point], list[tuple[float, float]]]] = {
    "iDB-PD, proportional": (partial(_barrier, "proportional"), list(product(_RATES, (0.1, 1)))),
    "iDB-PD, two-sided": (partial(_barrier, "two_sided"), list(product(_RATES, (0.1, 1)))),
    "iDB-PD, theory": (partial(_barrier, "theory"), list(product(_RATES, (0.3, 1)))),
    "iDB-PD, decaying": (partial(_barrier, "decaying"), list(product(_RATES, (1, 10)))),
    "Cooper, SGD": (partial(_cooper, torch.optim.SGD), list(product(_RATES, (0.1, 1)))),
    "Cooper, Adam": (partial(_cooper, torch.optim.Adam), list(product((0.01, 0.03, 0.1), (0.1, 1)))),
    **{f"Sum, weight {weight}": (_weighted, [(rate, weight) for rate in _RATES]) for weight in (1, 2, 5, 10)},
}


def _run(file: Path, method: str, setting: tuple[float, float], seed: int) -> dict[str, Any]:
    problem, start = _problem(file, seed), time.process_time()
    try:
        x = _METHODS[method][0](problem, *setting)
    except (ValueError, FloatingPointError) as error:
        if seed in _SEEDS or "not finite" not in str(error):
            raise
        return {"objective": math.inf, "excess": math.inf}  # a setting that diverges is never chosen
    seconds = time.process_time() - start
    first, second = (loss.item() for loss in problem.robust(x, 0, 1))
    return {
        "objective": first,
        "excess": second / problem.limit - 1,
        "worst": problem.losses(x, 1)[0].max().item() / problem.limit - 1,
        "seconds": seconds,
    }


def compare(file: Path, output: Path) -> dict[str, list[dict[str, Any]]]:
    logging.getLogger(sip.__name__).setLevel(logging.ERROR)  # the table shows the violations
    results = Results(output / "sip_yeast.json", SETTINGS)

    def get(method: str, setting: tuple[float, float], seed: int = 0) -> dict[str, Any]:
        return results.get(f"{method}, {setting}, seed {seed}", _run, file, method, setting, seed)

    def merit(method: str, setting: tuple[float, float]) -> tuple[float, float]:
        run = get(method, setting)
        return max(run["excess"], TOLERANCE), run["objective"]

    best = {method: min(grid, key=partial(merit, method)) for method, (_, grid) in _METHODS.items()}
    runs = {method: [get(method, setting, seed) for seed in _SEEDS] for method, setting in best.items()}
    print_table(
        ("Method", "Setting", "Objective", "Robust loss over its limit", "Worst row over it", "CPU seconds"),
        (
            (
                method,
                ", ".join(f"{number:g}" for number in best[method]),
                mean_and_error([run["objective"] for run in own], ".3f"),
                ", ".join(f"{run['excess']:+.2%}" for run in own),
                f"{statistics.fmean(run['worst'] for run in own):+.0%}",
                f"{statistics.fmean(run['seconds'] for run in own):.1f}",
            )
            for method, own in runs.items()
        ),
    )
    return runs
