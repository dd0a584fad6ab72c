"""Simulated quantum gradients beside finite differences, and the game, LP and SDP solvers beside HiGHS and SCS.

python benchmarks/quantum.py --data FOLDER    # with Netlib's afiro.mps, and SDPLIB's theta1.dat-s and mcp100.dat-s

Seconds are processor time. Set OMP_NUM_THREADS=1. On the SDPs, mirror descent's bound depends on rounding, and so on
the BLAS kernels.

Get the files from https://github.com/coin-or-tools/Data-Netlib (Gay, 1985) and
https://github.com/vsdp/SDPLIB (Borchers, 1999).

The quadratic has the condition number 10 and noise of 1e-10. Its device has 14 bits and central differences, so the
simulated law is exact. The programs' bounds on sums and multipliers are round numbers above those of the solutions.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from _common import Results, print_table
from _programs import read_mps, read_sdpa
from scipy.optimize import linprog
from scipy.sparse import csr_array

from hf_optim.solvers import common, quantum
from hf_optim.solvers.common import Array
from hf_optim.utils.imports import require

SEEDS = (0, 1, 2)
DIMENSIONS = (2, 8, 32, 128, 512, 2048)
SOURCES = ("Quantum, 9 shots", "Quantum, 3 shots", "Forward differences", "SPSA")
NOISE, TARGET, CURVATURES = 1e-10, 1e-3, (0.1, 1.0)
GAMES = ((20, 30), (200, 300), (1000, 1000))
# The published optimum, and the trace that the constraints imply.
SDPS = {"theta1": (23.0, 1.0), "mcp100": (226.1574, 100.0)}
AFIRO = -464.753142857
DEVICE = quantum.Device(bits=12)


def quadratic(dimension: int, seed: int) -> Callable[[Array], Any]:
    """With a minimum of 0 at the distance 1 from the origin. A reflection couples all the coordinates."""
    centre, normal = (v / np.linalg.norm(v) for v in np.random.default_rng(seed).normal(size=(2, dimension)))
    curvatures = np.linspace(*CURVATURES, dimension)

    def f(x: Array) -> Any:
        offset = x - centre
        return (offset - 2 * (offset @ normal)[..., None] * normal) ** 2 @ curvatures / 2

    return f


class Spsa:
    """A central difference along one direction of random signs."""

    def __init__(self, f: Callable[[Array], Any], seed: int, spacing: float = 1e-3) -> None:
        self._f, self._rng, self._spacing, self.queries = f, np.random.default_rng(seed), spacing, 0

    def __call__(self, x: Array) -> Array:
        signs = self._rng.integers(2, size=len(x)) * 2.0 - 1
        values = self._f(x + self._spacing * np.array([signs, -signs])) + self._rng.uniform(-NOISE, NOISE, 2)
        self.queries += 2
        return (values[0] - values[1]) / (2 * self._spacing) * signs


def queries_to_target(name: str, dimension: int, seed: int) -> dict[str, int]:
    """Gradient descent with the step 1 / L, or SPSA's 1 / trace, until the value has fallen to TARGET of the first."""
    f, x = quadratic(dimension, seed), np.zeros(dimension)
    source: Any = Spsa(f, seed)
    step_size, steps = (2 / sum(CURVATURES) / dimension, 2 * dimension) if name == "SPSA" else (1.0, 1)
    if name == "Forward differences":
        source = quantum.FiniteDifferences(f, spacing=2 * NOISE**0.5, noise=NOISE, vectorized=True, seed=seed)
    elif name != "SPSA":
        # With `central`, the outcome law is exact for a quadratic.
        device = quantum.Device(bits=14, shots=int(name.split()[1]), box=0.01, radius=0, noise=NOISE, central=True)
        source = quantum.QuantumGradient(f, lipschitz=1, device=device, simulator="affine", vectorized=True, seed=seed)
    target = TARGET * f(x)
    for _ in range(200):
        before = source.queries
        options: dict[str, Any] = {"method": "gradient", "step_size": step_size, "max_steps": steps, "progress": False}
        result = quantum.minimize(source, x, f=f, **options)
        if (reached := result.history["value"] <= target).any():
            queries = before + int(result.history["queries"][reached.argmax()])
            return {"queries": queries, "evaluations": getattr(source, "evaluations", queries)}
        x = result.x
    raise RuntimeError(f"{name} did not reach the target in {dimension} dimensions.")


def dimensions(results: Results) -> dict[str, list[float]]:
    def middle(name: str, dimension: int, key: str = "queries") -> float:
        runs = (results.get(f"{name} d={dimension} {s}", queries_to_target, name, dimension, s) for s in SEEDS)
        return median(run[key] for run in runs)

    curves = {name: [middle(name, dimension) for dimension in DIMENSIONS] for name in SOURCES}
    simulated = [middle(SOURCES[0], dimension, "evaluations") for dimension in DIMENSIONS]
    rows = {**curves, "Evaluations spent simulating 9 shots": simulated}
    print_table(["Dimension", *map(str, DIMENSIONS)], ([name, *(f"{n:,}" for n in row)] for name, row in rows.items()))
    return curves


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def play(shape: tuple[int, int], seed: int, options: dict[str, Any] | None) -> dict[str, float]:
    loss, (rows, columns) = np.random.default_rng(seed).uniform(-1, 1, shape), shape
    if options is not None:
        ours = quantum.solve_game(loss, seed=seed, progress=False, **options)
        return {"value": ours.value, "gap": ours.gap, "seconds": ours.seconds}
    program = {
        "c": np.r_[np.zeros(rows), 1],
        "A_ub": np.c_[loss.T, -np.ones(columns)],
        "b_ub": np.zeros(columns),
        "A_eq": [np.r_[np.ones(rows), 0]],
        "b_eq": [1],
        "bounds": [(0, None)] * rows + [(None, None)],
    }
    # The faster of HiGHS's two methods counts. The largest game gets the interior-point method alone.
    methods = ["highs-ipm"] + ["highs-ds"] * (shape != GAMES[-1])
    peer, seconds = min((timed(linprog, **program, method=method) for method in methods), key=lambda run: run[1])
    gap = (peer.x[:-1] @ loss).max() - (loss @ -peer.ineqlin.marginals).min()
    return {"value": peer.fun, "gap": abs(gap), "seconds": seconds}


def games(results: Results) -> None:
    descent = {"method": "mirror_descent", "max_steps": 2000}
    contenders: dict[str, Any] = {"linprog": None, "mirror_prox": {"max_steps": 20_000}, "mirror_descent": descent}
    contenders["mirror_descent, device"] = {**descent, "device": quantum.Device(bits=6)}
    rows = []
    for shape in GAMES:
        seeds = SEEDS if shape[0] < 1000 else SEEDS[:1]
        runs = {
            name: [results.get(f"game {shape} {name} {seed}", play, shape, seed, options) for seed in seeds]
            for name, options in contenders.items()
        }
        for name, own in runs.items():
            excess = median(run["value"] - peer["value"] for run, peer in zip(own, runs["linprog"], strict=True))
            gap, seconds = (median(run[key] for run in own) for key in ("gap", "seconds"))
            rows.append(["{} × {}".format(*shape), name, f"{excess:.1e}", f"{gap:.1e}", f"{seconds:.3f}"])
    print_table(["Game", "Solver", "Loss above linprog's", "Gap", "Seconds"], rows)


def ours(solve: Callable[..., quantum.ProgramResult], options: dict[str, Any]) -> dict[str, Any]:
    result = solve(progress=False, **options)
    curve = {"step": result.history["step"].tolist(), "bound": result.history["bound"].tolist()}
    figures = ("value", "bound", "violation", "steps", "seconds")
    return {key: getattr(result, key) for key in figures} | {"curve": curve}


def highs(program: dict[str, Any]) -> dict[str, Any]:
    result, seconds = min((timed(linprog, **program) for _ in range(3)), key=lambda run: run[1])
    violation = max(-result.slack.min(), np.abs(result.con).max())
    return {"value": result.fun, "violation": abs(violation), "steps": result.nit, "seconds": seconds}


def scs(program: dict[str, Any]) -> dict[str, Any]:
    """Through CVXPY, at the tolerance that is our default."""
    cvxpy = require("cvxpy", extra="benchmarks", purpose="The comparison with SCS")
    rows = csr_array(program["A_eq"].reshape(len(program["b_eq"]), -1))
    x = cvxpy.Variable(program["C"].shape, PSD=True)
    objective = cvxpy.Maximize(cvxpy.sum(cvxpy.multiply(program["C"], x)))
    problem = cvxpy.Problem(objective, [rows @ cvxpy.vec(x, order="C") == program["b_eq"]])
    value, seconds = timed(problem.solve, solver="SCS", eps=1e-4)
    violation = np.abs(rows @ x.value.ravel() - program["b_eq"]).max()
    return {"value": value, "violation": violation, "steps": problem.solver_stats.num_iters, "seconds": seconds}


def programs(results: Results, data: Path) -> dict[str, dict[str, Any]]:
    """No step size is tuned. `max_sum` and `max_multipliers` are round numbers above those of the known solutions."""
    lp = read_mps(data / "afiro.mps")
    problems = {"afiro": (partial(quantum.solve_lp, **lp, max_sum=3000), "linprog", partial(highs, lp), AFIRO, 20)}
    for (name, (optimum, trace)), radius in zip(SDPS.items(), (2000, 150), strict=True):
        sdp = read_sdpa(data / f"{name}.dat-s")
        problems[name] = partial(quantum.solve_sdp, **sdp, trace=trace), "SCS", partial(scs, sdp), optimum, radius
    rows, everything = [], {}
    for name, (solve, peer, run_peer, optimum, radius) in problems.items():
        steps = {"max_steps": 20_000 if name == "afiro" else 3000}
        descent = {"method": "mirror_descent", "max_multipliers": radius, **steps}
        contenders = {"mirror_prox": {}, "subgradient": {"method": "subgradient", **steps}, "mirror_descent": descent}
        contenders["mirror_descent, device"] = {**descent, "device": DEVICE}
        if name == "afiro":
            contenders["mirror_prox, device"] = {"device": quantum.Device(bits=16), "max_steps": 1000}
        runs = {peer: results.get(f"{name} {peer}", run_peer)}
        runs |= {key: results.get(f"{name} {key}", ours, solve, options) for key, options in contenders.items()}
        for key, run in runs.items():
            bound = f"{run['bound']:.4f} ({abs(run['bound'] / optimum - 1):.4%})" if "bound" in run else ""
            figures = f"{run['value']:.4f}", f"{run['violation']:.0e}", f"{run['steps']:,}", f"{run['seconds']:.3f}"
            rows.append([name, key, bound, *figures])
        everything[name] = runs
    print_table(["Problem", "Solver", "Bound (off the optimum)", "Value", "Violation", "Steps", "Seconds"], rows)
    return everything


def draw(file: Path, curves: dict[str, list[float]], runs: dict[str, Any]) -> None:
    figure = require("matplotlib.figure", extra="plot", purpose="Drawing").Figure((12, 3.7), layout="constrained")
    shot, queries, bounds = figure.subplots(1, 3)
    slope = np.array([0.37, -0.81])
    estimator = quantum.QuantumGradient(lambda x: x @ slope, lipschitz=1, device=quantum.Device(bits=4))
    values, chances = estimator.distribution(np.zeros(2))
    mesh = shot.pcolormesh(values, values, chances.T, cmap="Blues", norm="log", vmin=1e-4, vmax=1)
    figure.colorbar(mesh, label="Probability")
    shot.annotate("True gradient", slope, (-1.3, -0.3), arrowprops={"arrowstyle": "->", "color": "C1"})
    shot.set(title="One shot on 2 × 4 qubits", xlabel="First coordinate", ylabel="Second coordinate")
    for name, curve in curves.items():
        queries.loglog(DIMENSIONS, curve, ".-", label=name)
    queries.set(title="Descent to 0.1% of the first error", xlabel="Dimension", ylabel="Oracle queries")
    for name, run in runs.items():
        if "curve" in run:
            bounds.loglog(run["curve"]["step"], np.array(run["curve"]["bound"]) / SDPS["theta1"][0] - 1, label=name)
    bounds.axhline(0.01, color="grey", linewidth=0.8)
    bounds.set(title="The SDP theta1", xlabel="Step", ylabel="Upper bound's relative excess")
    for axes in (queries, bounds):
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(file, dpi=90)
    print(f"Drew {file}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if missing := [n for n in ("afiro.mps", *(f"{name}.dat-s" for name in SDPS)) if not (options.data / n).is_file()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}.")
    common.clock = time.process_time
    results = Results(options.output / "quantum.json", {"noise": NOISE, "target": TARGET})
    runs = programs(results, options.data)
    games(results)
    draw(options.output / "quantum.png", dimensions(results), runs["theta1"])


if __name__ == "__main__":
    main()
