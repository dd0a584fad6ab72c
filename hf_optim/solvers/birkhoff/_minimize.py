"""`minimize`: the search, held to a budget of calls."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_intdigest

from hf_optim._options import COUNT, DECAY_RATE, NUMBER, WHOLE, optional
from hf_optim.solvers._inputs import as_number, check_callable, check_size
from hf_optim.solvers._result import SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.birkhoff._checks import TERMS, Matrix, Permutation, as_permutation, check_items
from hf_optim.solvers.birkhoff._decomposition import barrier_of
from hf_optim.solvers.birkhoff._extension import Objective
from hf_optim.solvers.birkhoff._problems import Problem
from hf_optim.solvers.birkhoff._search import Proposals, Search, compile_kernels

_MAX_TERMS = 100
_REMEMBERED = 1 << 19
_REPEATS_BEFORE_STOPPING = 10_000


@dataclass(frozen=True, kw_only=True, eq=False)
class BirkhoffResult(SolverResult):
    """`steps` counts the calls of f, and `history` has the "step", "seconds" and "value" of each improvement.

    `stop_reason` is "max_evaluations", "max_seconds", "target", "exhausted" (every permutation was tried, so this is
    the optimum) or "converged" (the search finds no permutation that it has not tried).

    Attributes:
        permutation: The best one that f was called on.
        value: Its f.
    """

    permutation: Permutation
    value: float


def minimize(
    f: Objective,
    n: int,
    init: Any = None,
    *,
    max_evaluations: int | None = 20_000,
    max_seconds: float | None = None,
    target: float | None = None,
    mask: Any = None,
    max_terms: int = 3,
    step_size: float = 0.1,
    seed: int = 0,
    progress: bool = True,
) -> BirkhoffResult:
    """Search for the permutation of 0, …, n − 1 with the lowest `f`, by Frank-Wolfe steps on its Birkhoff extension.

    The result is the best permutation that `f` was called on. If the budget covers all n! of them, all are tried.

    Args:
        f: From an array of n integers to a finite number. Values are remembered, so it should be deterministic.
        n: The number of items, at most 2,000.
        init: A permutation to improve. It is tried first, so the result is never worse.
        max_evaluations: The most calls of `f`, also beside `max_seconds`. With None, only that limits the search.
        max_seconds: Looked at after each call.
        target: Stop at a value this low.
        mask: (n, n). `f` sees only permutations with `mask[i, p[i]]` true for every i. A tree problem brings its own.
        max_terms: Where each decomposition is cut, at most 100. Later terms lie further from the best permutation.
        step_size: The share of the matrix that a Frank-Wolfe step moves.
        seed: With the same values of `f`, the same seed gives the same calls.
        progress: Show a bar on a long run.
    """
    check_callable("f", f, "a permutation")
    COUNT.check("n", n)
    check_items(n)
    optional(COUNT).check("max_evaluations", max_evaluations)
    WHOLE.check("seed", seed)
    optional(NUMBER).check("target", target)
    TERMS.check("max_terms", max_terms)
    check_size("`max_terms`", max_terms, _MAX_TERMS, "A search does well with 3 to 5.")
    DECAY_RATE.check("step_size", step_size)
    if max_evaluations is None and max_seconds is None:
        raise ValueError("The search would never end. Set `max_evaluations` or `max_seconds`.")
    barrier = _barrier(f, n, mask)
    init = None if init is None else _checked_init(init, n, barrier)

    if is_exhaustive := max_evaluations is not None and math.factorial(n) <= max_evaluations:
        source = _everything(init, barrier)
    else:
        compile_kernels()
        source = Search(barrier, max_terms, step_size, np.random.default_rng(seed)).proposals(init)
    run = Run("Searching permutations", max_evaluations, max_seconds, progress)

    def is_late() -> bool:
        return max_seconds is not None and run.seconds >= max_seconds

    proposals = _without_repeats(source, (lambda: False) if is_exhaustive else is_late)
    best = candidate = next(proposals)
    lowest = math.inf
    for _ in run:
        value = as_number("f", f(candidate.copy()))
        if value < lowest:
            best, lowest = candidate, value
            run.record(value=value, seconds=run.seconds)
        if target is not None and value <= target:
            run.stop("target")
        try:
            candidate = proposals.send(value)
        except StopIteration:
            run.stop("exhausted" if is_exhaustive else "max_seconds" if is_late() else "converged")
        if run.steps == max_evaluations:
            run.stop("max_evaluations")
    return BirkhoffResult(permutation=best, value=lowest, **run.summary())


def _without_repeats(proposals: Proposals, is_late: Callable[[], bool]) -> Proposals:
    """Pass on the new proposals, and answer the others from memory. End when only those come, or one comes late."""
    known: dict[int, float] = {}
    permutation, repeats = next(proposals), 0
    while repeats < _REPEATS_BEFORE_STOPPING:
        if (key := xxh3_128_intdigest(permutation.tobytes())) in known:
            if is_late():
                return
            repeats += 1
        else:
            if len(known) == _REMEMBERED:
                known.clear()
            known[key], repeats = (yield permutation), 0
        try:
            permutation = proposals.send(known[key])
        except StopIteration:
            return


def _everything(init: Permutation | None, barrier: Matrix) -> Proposals:
    if init is not None:
        yield init
    for permutation in _completions([], [np.flatnonzero(row == 0).tolist() for row in barrier]):
        yield np.array(permutation)


def _completions(start: list[int], allowed: list[list[int]]) -> Iterator[list[int]]:
    """In lexical order. A forbidden cell ends its whole branch, since a mask may allow very few of the n!."""
    if len(start) == len(allowed):
        yield start
        return
    for column in allowed[len(start)]:
        if column not in start:
            yield from _completions([*start, column], allowed)


def _barrier(f: Objective, n: int, mask: Any) -> Matrix:
    if isinstance(f, Problem) and f.n != n:
        raise ValueError(f"`n` is {n}, but this problem permutes {f.n} items. Pass its `.n`.")
    masks = [given for given in (mask, f.mask if isinstance(f, Problem) else None) if given is not None]
    return barrier_of(sum(barrier_of(given, n) for given in masks) == 0, n) if masks else np.zeros((n, n))


def _checked_init(init: Any, n: int, barrier: Matrix) -> Permutation:
    permutation = as_permutation("init", init, n).copy()
    if (rows := barrier[np.arange(n), permutation].nonzero()[0]).size:
        raise ValueError(f"`init[{rows[0]}]` is {permutation[rows[0]]}, which the mask forbids. Change one of the two.")
    return permutation
