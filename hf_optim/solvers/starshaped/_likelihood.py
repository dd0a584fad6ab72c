"""The concave fit: P(outside | x) = 1 − exp(−λ·f_a(x))."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize
from scipy.sparse import csr_array

from hf_optim.solvers._result import SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.starshaped._fans import Fan, by_label, typical_coefficients

# Added to each score, so that an outside point at the centre has a finite likelihood.
SCORE_FLOOR = 1e-12
# Of λ·a, in the unit of `typical_coefficients`.
_LOWEST, _HIGHEST = 1e-9, 1e6
_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Uniqueness:
    """The paper's rank test, on the likelihood without a ridge. It is sufficient, and not necessary.

    Attributes:
        is_strictly_concave: The outside points' coefficients have full rank.
        is_unique: The inside points' have too, so there is exactly one maximiser.
        inside_rank: Of at most the number of rays.
        outside_rank: Likewise.
        collapsed_rays: Those that only outside points touch. Their a grows without end, so no maximiser exists.
        open_rays: Those that only inside points touch. Their a is 0, and the star is unbounded along them.
        untouched_rays: Those about which the data says nothing.
    """

    is_strictly_concave: bool
    is_unique: bool
    inside_rank: int
    outside_rank: int
    collapsed_rays: list[int]
    open_rays: list[int]
    untouched_rays: list[int]


@dataclass(frozen=True, kw_only=True, eq=False)
class LikelihoodResult(SolverResult):
    """The history holds the "value" of each step.

    Attributes:
        x: a at the rate λ = 1, one for each ray. The estimator's `a_` is this divided by its `rate_`.
        value: The log-likelihood, less the ridge term.
        uniqueness: Whether another a could do as well.
    """

    x: NDArray[np.float64]
    value: float
    uniqueness: Uniqueness


def log_likelihood(inside_scores: NDArray[np.float64], outside_scores: NDArray[np.float64]) -> Any:
    """From the scores λ·f_a, whose first axis runs over the points."""
    return np.log(-np.expm1(-outside_scores - SCORE_FLOOR)).sum(0) - inside_scores.sum(0)


def fit_likelihood(
    fan: Fan,
    points: Any,
    labels: Any,
    *,
    ridge: float = 0.0,
    max_steps: int | None = 1000,
    max_seconds: float | None = None,
    progress: bool = True,
) -> LikelihoodResult:
    """Maximise Σ_outside ln(1 − exp(−f_a)) − Σ_inside f_a − ridge/2 · ‖a‖² over a > 0, by L-BFGS-B.

    That is the likelihood at λ = 1; for another rate, the answer is divided by it. Without a ridge, the vertex of a
    collapsed ray is put a million times closer than that ray's points; an untouched ray keeps its start.

    Args:
        fan: It is centred on the origin.
        points: Of shape (points, d).
        labels: 0 for inside, 1 for outside.
        ridge: It draws the star outward, most where points are few.

    Examples:
        >>> points = [[-4], [-3], [-2], [-1], [1], [2], [3], [4]]
        >>> fit_likelihood(Fan([[-1], [1]]), points, [0, 1, 1, 1, 1, 1, 0, 0]).x.round(2).tolist()
        [0.46, 0.24]
    """
    run = Run("Fitting the star", max_steps, max_seconds, progress)
    inside, outside = by_label(fan, points, labels)
    uniqueness = _uniqueness(inside, outside)
    unit, pull, count = typical_coefficients(inside, outside), inside.sum(0), inside.shape[0] + outside.shape[0]

    def objective(scaled: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        a = scaled / unit
        scores = outside @ a
        push = outside.T @ (np.exp(-scores) / -np.expm1(-scores - SCORE_FLOOR))
        value = log_likelihood(pull * a, scores) - ridge / 2 * a @ a
        return -value / count, -(push - pull - ridge * a) / unit / count

    lowest = np.full(len(unit), _LOWEST)
    if not ridge:
        lowest[uniqueness.collapsed_rays] = _HIGHEST
    scaled, steps = np.maximum(lowest, 1 / fan.rays.shape[1]), iter(run)
    highest = np.where(lowest == _HIGHEST, _HIGHEST, np.inf)

    def record(intermediate_result: Any) -> None:
        if next(steps, None) is None:
            raise StopIteration
        scaled[:] = intermediate_result.x
        run.record(value=-intermediate_result.fun * count)

    value, before = objective(scaled)[0], np.inf
    run.record(value=-value * count)
    # Next to the pole of the logarithm its line search can give up early, and a restart gets it going again.
    while value < before - 1e-12 and not run.summary()["stop_reason"]:
        options = {"gtol": _TOLERANCE, "ftol": 1e-15, "maxiter": 2**30, "maxfun": 2**30, "maxls": 50}
        bounds = Bounds(lowest, highest)
        minimize(objective, scaled.copy(), jac=True, method="L-BFGS-B", bounds=bounds, callback=record, options=options)
        before, value = value, objective(scaled)[0]
    run.stop("converged")
    return LikelihoodResult(x=scaled / unit, value=float(-value * count), uniqueness=uniqueness, **run.summary())


def _uniqueness(inside: csr_array, outside: csr_array) -> Uniqueness:
    inside_rank, outside_rank, count = _rank(inside), _rank(outside), inside.shape[1]
    pulled, pushed = inside.sum(0) > 0, outside.sum(0) > 0
    rays = (np.flatnonzero(mask).tolist() for mask in (pushed & ~pulled, pulled & ~pushed, ~pulled & ~pushed))
    return Uniqueness(outside_rank == count, inside_rank == outside_rank == count, inside_rank, outside_rank, *rays)


def _rank(rows: csr_array) -> int:
    gram = (rows.T @ rows).toarray()
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    return int((np.linalg.eigvalsh(gram / norms / norms[:, None]) > 1e-11).sum())


def best_threshold(inside_scores: NDArray[np.float64], outside_scores: NDArray[np.float64]) -> float:
    """The positive λ at which "outside if score > λ" errs least, between two scores; of equals, the middle one."""
    levels = np.unique(np.r_[0, inside_scores, outside_scores])
    # Scores that differ only by rounding are no place for a boundary.
    candidates = np.r_[((levels[:-1] + levels[1:]) / 2)[np.diff(levels) > 1e-9 * levels[1:]], 2 * levels[-1] or 1.0]
    errors = sum(count_errors(inside_scores, outside_scores, candidates))
    best = np.flatnonzero(errors == np.min(errors))
    return float(candidates[best[(len(best) - 1) // 2]])


def count_errors(inside_scores: NDArray[np.float64], outside_scores: NDArray[np.float64], thresholds: Any) -> Any:
    """For each threshold, the inside points left out (false positives) and the outside points let in (negatives)."""
    kept, let_in = (np.searchsorted(np.sort(scores), thresholds, "right") for scores in (inside_scores, outside_scores))
    return len(inside_scores) - kept, let_in
