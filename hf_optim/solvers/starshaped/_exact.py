"""The fewest errors, by linear and mixed-integer programming."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from threading import Event, Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp
from tqdm.auto import tqdm

from hf_optim._options import SWITCH
from hf_optim.solvers._inputs import check_size
from hf_optim.solvers._result import Curves, SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.starshaped._fans import Fan, by_label, typical_coefficients
from hf_optim.solvers.starshaped._likelihood import best_threshold, count_errors, fit_likelihood

_MAX_POINTS = 1000
# The proof covers the stars in which each outside point that is right has f_a ≥ 1 + this.
_MARGIN = 1e-4
_LEAST_MARGIN = 1e-7
_LOWEST = 1e-12
_TITLE = "Fitting the star exactly"
_TICK_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True, eq=False)
class ExactResult(SolverResult):
    """`stop_reason` is "converged" once `value` is proved least. The history holds "value" and "lower_bound".

    Attributes:
        x: a, one for each ray.
        value: The number of points that it misclassifies.
        lower_bound: No star misclassifies fewer, of those that give each right outside point f_a ≥ 1.0001.
    """

    x: NDArray[np.float64]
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

    def errors(a: NDArray[np.float64]) -> int:
        return int(sum(count_errors(inside @ a, outside @ a, 1.0)))

    best = _widest(inside, outside)[0]
    if best is None:
        best = fit_likelihood(fan, points, labels, progress=False).x * unit
        best /= best_threshold(inside @ best, outside @ best)
    lower_bound, conflicts = 0, list[NDArray[np.bool_]]()
    for _ in run:
        if errors(best) > lower_bound:
            seconds = None if max_seconds is None else max(max_seconds - run.seconds, 0)
            with _clock_bar(seconds) if progress else nullcontext():
                right, bound, is_finished = _fewest_errors(inside, outside, _MARGIN, conflicts, seconds)
            lower_bound = max(lower_bound, bound)
            if right is not None:
                # The programme's tolerances can pass a point that is wrong, so the claim is checked.
                a, conflict = _widest(inside[right[: inside.shape[0]]], outside[right[inside.shape[0] :]])
                if a is None:
                    conflicts.append(np.isin(np.arange(count), np.flatnonzero(right)[conflict]))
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

    (thread := Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _in_units(fan: Fan, points: Any, labels: Any) -> tuple[sparse.csr_array, sparse.csr_array, NDArray[np.float64]]:
    """The solver's tolerances are absolute."""
    inside, outside = by_label(fan, points, labels)
    unit = typical_coefficients(inside, outside)
    return inside @ sparse.diags_array(1 / unit), outside @ sparse.diags_array(1 / unit), unit


def _widest(inside: sparse.csr_array, outside: sparse.csr_array) -> tuple[Any, NDArray[np.bool_]]:
    """Maximise δ ≤ 1 with f ≤ 1 inside and f ≥ 1 + δ outside.

    Returns a with the boundary in the middle of the gap, or None if there is no gap; and the points that limit δ.
    """
    is_outside = np.repeat([0.0, 1.0], [inside.shape[0], outside.shape[0]])
    rows, count = sparse.hstack([sparse.vstack([inside, -outside]), is_outside[:, None]]), inside.shape[1]
    found = linprog(np.r_[np.zeros(count), -1], rows, 1 - 2 * is_outside, bounds=[(0, None)] * count + [(None, 1)])
    if not found.success:
        raise FloatingPointError(f"The linear programme failed: {found.message} Rescale the points.")
    gap = found.x[-1]
    a = np.maximum(found.x[:-1], _LOWEST) / (1 + gap / 2) if gap > _LEAST_MARGIN else None
    return a, found.ineqlin.marginals != 0


def _fewest_errors(
    inside: sparse.csr_array,
    outside: sparse.csr_array,
    margin: float,
    conflicts: list[NDArray[np.bool_]],
    seconds: float | None,
) -> tuple[NDArray[np.bool_] | None, int, bool]:
    """Which points to get right (inside ones first), a bound on the errors, and whether the search finished.

    A binary z for each point lifts its constraint: f ≤ 1 + M·z inside, and f ≥ (1 + margin)(1 − z) outside.
    """
    entries, (_, rays) = outside.tocoo(), outside.shape
    # Once a ray alone shuts out every outside point that touches it, a larger a gains nothing. That bounds M.
    highest = np.zeros(rays)
    np.maximum.at(highest, entries.col, (1 + margin) / entries.data)
    lifts = np.r_[np.maximum(inside @ highest - 1, 0), np.full(outside.shape[0], 1 + margin)]
    rows = sparse.hstack([sparse.vstack([inside, -outside]), -sparse.diags_array(lifts)])
    constraints = [LinearConstraint(rows, ub=np.r_[np.ones(inside.shape[0]), np.full(outside.shape[0], -1 - margin)])]
    constraints += [LinearConstraint(np.r_[np.zeros(rays), conflict], lb=1) for conflict in conflicts]
    is_flag = np.r_[np.zeros(rays), np.ones(len(lifts))]
    options = {"mip_rel_gap": 0} | ({} if seconds is None else {"time_limit": seconds})
    bounds = Bounds(0, np.r_[highest, np.ones(len(lifts))])
    found = milp(is_flag, integrality=is_flag, bounds=bounds, constraints=constraints, options=options)
    if found.status > 1:
        raise FloatingPointError(f"The mixed-integer programme failed: {found.message} Rescale the points.")
    bound = int(np.ceil(max(found.mip_dual_bound or 0, 0) - 1e-6))
    return None if found.x is None else found.x[rays:] < 0.5, bound, found.success
