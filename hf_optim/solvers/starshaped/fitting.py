"""Fitting a star: by the concave likelihood, or with the fewest errors."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from threading import Event, Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp, minimize
from scipy.sparse import csr_array
from tqdm.auto import tqdm

from hf_optim.solvers.common import Array, Curves, Run, SolverResult, check_size
from hf_optim.solvers.starshaped.fans import Fan, by_label, typical_coefficients
from hf_optim.utils.options import SWITCH

# Added to each score, so that an outside point at the centre has a finite likelihood.
SCORE_FLOOR = 1e-12
# Bounds on λ·a, in the unit of `typical_coefficients`.
_LOWEST, _HIGHEST = 1e-9, 1e6
_TOLERANCE = 1e-9
_MAX_POINTS = 1000
# The proof covers the stars in which each outside point that is right has f_a ≥ 1 + this.
_MARGIN = 1e-4
_MIN_MARGIN = 1e-7
_LOWEST_EXACT = 1e-12
_TITLE = "Fitting the star exactly"
_TICK_SECONDS = 2.0


# The concave fit: P(outside | x) = 1 − exp(−λ·f_a(x)).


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

    x: Array
    value: float
    uniqueness: Uniqueness


def log_likelihood(inside_scores: Array, outside_scores: Array) -> Any:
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
    unit, count = typical_coefficients(inside, outside), inside.shape[0] + outside.shape[0]
    inside_gradient = inside.sum(0)

    def objective(scaled: Array) -> tuple[float, Array]:
        a = scaled / unit
        scores = outside @ a
        outside_gradient = outside.T @ (np.exp(-scores) / -np.expm1(-scores - SCORE_FLOOR))
        value = log_likelihood(inside_gradient * a, scores) - ridge / 2 * a @ a
        return -value / count, -(outside_gradient - inside_gradient - ridge * a) / unit / count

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
    while value < before - 1e-12 and not run.stop_reason:
        options = {"gtol": _TOLERANCE, "ftol": 1e-15, "maxiter": 2**30, "maxfun": 2**30, "maxls": 50}
        bounds = Bounds(lowest, highest)
        minimize(objective, scaled.copy(), jac=True, method="L-BFGS-B", bounds=bounds, callback=record, options=options)
        before, value = value, objective(scaled)[0]
    run.stop("converged")
    return LikelihoodResult(x=scaled / unit, value=float(-value * count), uniqueness=uniqueness, **run.summary())


def _uniqueness(inside: csr_array, outside: csr_array) -> Uniqueness:
    inside_rank, outside_rank, count = _rank(inside), _rank(outside), inside.shape[1]
    has_inside, has_outside = inside.sum(0) > 0, outside.sum(0) > 0
    rays = (
        np.flatnonzero(mask).tolist()
        for mask in (has_outside & ~has_inside, has_inside & ~has_outside, ~has_inside & ~has_outside)
    )
    return Uniqueness(outside_rank == count, inside_rank == outside_rank == count, inside_rank, outside_rank, *rays)


def _rank(rows: csr_array) -> int:
    gram = (rows.T @ rows).toarray()
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    return int((np.linalg.eigvalsh(gram / norms / norms[:, None]) > 1e-11).sum())


def best_threshold(inside_scores: Array, outside_scores: Array) -> float:
    """The positive λ at which "outside if score > λ" errs least, between two scores; of equals, the middle one."""
    levels = np.unique(np.r_[0, inside_scores, outside_scores])
    # Scores that differ only by rounding are no place for a boundary.
    candidates = np.r_[((levels[:-1] + levels[1:]) / 2)[np.diff(levels) > 1e-9 * levels[1:]], 2 * levels[-1] or 1.0]
    errors = sum(count_errors(inside_scores, outside_scores, candidates))
    best = np.flatnonzero(errors == np.min(errors))
    return float(candidates[best[(len(best) - 1) // 2]])


def count_errors(inside_scores: Array, outside_scores: Array, thresholds: Any) -> Any:
    """For each threshold, the inside points left out (false positives) and the outside points let in (negatives)."""
    kept, false_negatives = (
        np.searchsorted(np.sort(scores), thresholds, "right") for scores in (inside_scores, outside_scores)
    )
    return len(inside_scores) - kept, false_negatives


# The fewest errors, by linear and mixed-integer programming.


@dataclass(frozen=True, kw_only=True, eq=False)
class ExactResult(SolverResult):
    """`stop_reason` is "converged" once `value` is proved least. The history holds "value" and "lower_bound".

    Attributes:
        x: a, one for each ray.
        value: The number of points that it misclassifies.
        lower_bound: No star misclassifies fewer, of those that give each right outside point f_a ≥ 1.0001.
    """

    x: Array
    value: int
    lower_bound: int

    def _curves(self) -> Curves:
        return self._recorded("value", "lower_bound")


def fit_exact(
    fan: Fan,
    points: Any,
    labels: Any,
    *,
    max_steps: int | None = 100,
    max_seconds: float | None = 60.0,
    progress: bool = True,
) -> ExactResult:
    """The star with the fewest errors, for up to 1,000 points. The time grows fast with the number of errors.

    A step is one mixed-integer programme, and the first nearly always settles it. Among the stars that get the same
    points right, the answer has the widest margin. If the budget ends first, it is the best star found, and never worse
    than the likelihood's at its best rate.

    Args:
        fan: It is centred on the origin.
        points: Of shape (points, d).
        labels: 0 for inside, 1 for outside.
    """
    SWITCH.check("progress", progress)
    run = Run(_TITLE, max_steps, max_seconds, progress=False)
    inside, outside, unit = _in_units(fan, points, labels)
    count = inside.shape[0] + outside.shape[0]
    check_size("The number of points", count, _MAX_POINTS, "Use the likelihood, or fit a sample of them.")

    def errors(a: Array) -> int:
        return int(sum(count_errors(inside @ a, outside @ a, 1.0)))

    best = _widest_margin(inside, outside)[0]
    if best is None:
        best = fit_likelihood(fan, points, labels, progress=False).x * unit
        best /= best_threshold(inside @ best, outside @ best)
    lower_bound, conflicts = 0, list[NDArray[np.bool_]]()
    for _ in run:
        if errors(best) > lower_bound:
            seconds = None if max_seconds is None else max(max_seconds - run.seconds, 0)
            with _clock_bar(seconds) if progress else nullcontext():
                correct, bound, is_finished = _fewest_errors(inside, outside, conflicts, seconds)
            lower_bound = max(lower_bound, bound)
            if correct is not None:
                # The programme's tolerances can pass a point that is wrong, so the claim is checked.
                a, conflict = _widest_margin(inside[correct[: inside.shape[0]]], outside[correct[inside.shape[0] :]])
                if a is None:
                    conflicts.append(np.isin(np.arange(count), np.flatnonzero(correct)[conflict]))
                elif errors(a) <= errors(best):
                    best = a
            if not is_finished and errors(best) > lower_bound:
                run.stop("max_seconds")
        lower_bound = min(lower_bound, errors(best))
        run.record(value=errors(best), lower_bound=lower_bound)
        if errors(best) == lower_bound:
            run.stop("converged")
    return ExactResult(x=best / unit, value=errors(best), lower_bound=lower_bound, **run.summary())


@contextmanager
def _clock_bar(seconds: float | None) -> Iterator[None]:
    """One programme may use the whole budget and reports nothing on the way, so a thread shows the time spent."""
    form = "{desc}: {elapsed}" if seconds is None else "{l_bar}{bar}| {elapsed} of at most {total:.0f} s"
    done = Event()

    def tick() -> None:
        with tqdm(desc=_TITLE, total=seconds, bar_format=form, delay=_TICK_SECONDS / 2, mininterval=0) as bar:
            while not done.wait(_TICK_SECONDS):
                bar.update(min(_TICK_SECONDS, seconds - bar.n) if seconds else _TICK_SECONDS)

    thread = Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _in_units(fan: Fan, points: Any, labels: Any) -> tuple[csr_array, csr_array, Array]:
    """The coefficients, scaled to about 1 because the solver's tolerances are absolute, and their scale."""
    inside, outside = by_label(fan, points, labels)
    unit = typical_coefficients(inside, outside)
    return inside @ sparse.diags_array(1 / unit), outside @ sparse.diags_array(1 / unit), unit


def _widest_margin(inside: csr_array, outside: csr_array) -> tuple[Any, NDArray[np.bool_]]:
    """Maximise δ ≤ 1 with f ≤ 1 inside and f ≥ 1 + δ outside.

    Returns a with the boundary in the middle of the gap, or None if there is no gap; and the points that limit δ.
    """
    is_outside = np.repeat([0.0, 1.0], [inside.shape[0], outside.shape[0]])
    rows, count = sparse.hstack([sparse.vstack([inside, -outside]), is_outside[:, None]]), inside.shape[1]
    found = linprog(np.r_[np.zeros(count), -1], rows, 1 - 2 * is_outside, bounds=[(0, None)] * count + [(None, 1)])
    if not found.success:
        raise FloatingPointError(f"The linear programme failed: {found.message} Rescale the points.")
    gap = found.x[-1]
    a = np.maximum(found.x[:-1], _LOWEST_EXACT) / (1 + gap / 2) if gap > _MIN_MARGIN else None
    return a, found.ineqlin.marginals != 0


def _fewest_errors(
    inside: csr_array, outside: csr_array, conflicts: list[NDArray[np.bool_]], seconds: float | None
) -> tuple[NDArray[np.bool_] | None, int, bool]:
    """Which points to get right (inside ones first), a bound on the errors, and whether the search finished.

    A binary z for each point lifts its constraint: f ≤ 1 + M·z inside, and f ≥ (1 + margin)(1 − z) outside.
    """
    entries, rays = outside.tocoo(), outside.shape[1]
    # Once a ray alone shuts out every outside point that touches it, a larger a gains nothing. That bounds M.
    highest = np.zeros(rays)
    np.maximum.at(highest, entries.col, (1 + _MARGIN) / entries.data)
    lifts = np.r_[np.maximum(inside @ highest - 1, 0), np.full(outside.shape[0], 1 + _MARGIN)]
    rows = sparse.hstack([sparse.vstack([inside, -outside]), -sparse.diags_array(lifts)])
    constraints = [LinearConstraint(rows, ub=np.r_[np.ones(inside.shape[0]), np.full(outside.shape[0], -1 - _MARGIN)])]
    constraints += [LinearConstraint(np.r_[np.zeros(rays), conflict], lb=1) for conflict in conflicts]
    is_flag = np.r_[np.zeros(rays), np.ones(len(lifts))]
    options = {"mip_rel_gap": 0} | ({} if seconds is None else {"time_limit": seconds})
    bounds = Bounds(0, np.r_[highest, np.ones(len(lifts))])
    found = milp(is_flag, integrality=is_flag, bounds=bounds, constraints=constraints, options=options)
    if found.status > 1:
        raise FloatingPointError(f"The mixed-integer programme failed: {found.message} Rescale the points.")
    bound = int(np.ceil(max(found.mip_dual_bound or 0, 0) - 1e-6))
    return None if found.x is None else found.x[rays:] < 0.5, bound, found.success
