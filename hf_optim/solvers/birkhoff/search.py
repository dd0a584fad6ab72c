"""Minimising the extension: Frank-Wolfe with dynamic scores, and a network that learns to order items."""

import copy
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_128_intdigest

from hf_optim.solvers.birkhoff.extension import (
    TERMS,
    Matrix,
    Objective,
    Permutation,
    Terms,
    add_blame,
    as_permutation,
    backward,
    balanced,
    barrier_of,
    cheapest,
    check_items,
    draw_score,
    extension,
    frank_wolfe_step,
    peel,
    rescore,
    sinkhorn,
)
from hf_optim.solvers.birkhoff.problems import Problem
from hf_optim.solvers.common import Curves, Run, SolverResult, as_number, as_tensor, check_callable, check_size
from hf_optim.utils.options import COUNT, DECAY_RATE, NUMBER, POSITIVE, WHOLE, optional

Proposals = Generator[Permutation, float, None]

_STEPS_PER_MATRIX = 10
_SWEEPS = 5
_SWEEPS_OF_THE_MASK = 200
_PATIENCE = 0.25  # steps without a gain that end a descent, in units of n²
_ESCAPES = 2  # descents without a gain before a fresh start, in units of n
_FREED = (0.15, 0.5)  # the share of rows that an escape draws anew
_BLAME_KEPT = 0.5  # from one descent to the next
_MAX_TERMS = 100
_REMEMBERED = 1 << 19
_REPEATS_BEFORE_STOPPING = 10_000
_SINKHORN_SWEEPS = 10
# A confident network that is not yet balanced may leave no permutation on its positive entries.
_FLOOR = 1e-9


class _Anchor(NamedTuple):
    permutation: Permutation
    value: float


class _Search:
    """Frank-Wolfe with dynamic scores, as generators that yield a permutation and are sent its value.

    The score ranks an anchor first, so the later terms are edits of it. The gradient steps on the matrix decide which
    rows are edited. Each cell's `blame`, the increase of f that was seen with it, decides where they go.

    `barrier` is 0 in the cells that a permutation may use, and ∞ elsewhere.
    """

    def __init__(self, barrier: Matrix, max_terms: int, step_size: float, rng: np.random.Generator) -> None:
        self._n, self._barrier, self._step_size, self._rng = len(barrier), barrier, float(step_size), rng
        self._terms = Terms.empty(self._n, max_terms)
        self._blame = np.zeros_like(barrier)
        # A mask takes many sweeps to balance, so that is done once.
        self._uniform = balanced(np.exp(-barrier), _SWEEPS_OF_THE_MASK if barrier.any() else 1)

    def proposals(self, init: Permutation | None) -> Proposals:
        """Descend, free part of the best permutation and descend again; start afresh once that stops helping."""
        while True:
            best = yield from self._descend(self._top(draw_score(self._n, None, self._rng)) if init is None else init)
            init, failures = None, 0
            while failures < _ESCAPES * self._n:
                found = yield from self._descend(self._perturbed(best.permutation))
                failures = 0 if found.value < best.value else failures + 1
                best = found if found.value <= best.value else best

    def _descend(self, start: Permutation) -> Generator[Permutation, float, _Anchor]:
        anchor, idle_steps = _Anchor(start, (yield start)), 0
        self._blame *= _BLAME_KEPT
        while idle_steps < _PATIENCE * self._n**2:
            found = yield from self._frank_wolfe(anchor)
            idle_steps = 0 if found.value < anchor.value else idle_steps + _STEPS_PER_MATRIX
            anchor = found
        return anchor

    def _frank_wolfe(self, anchor: _Anchor) -> Generator[Permutation, float, _Anchor]:
        """A few steps from a new matrix. It is random, since in the uniform one all entries tie for the smallest."""
        noise, entries = self._rng.random((2, self._n, self._n))
        matrix = balanced(self._uniform * entries, _SWEEPS)
        score, gradient, tie = np.empty_like(matrix), np.empty_like(matrix), self._blame.mean()
        permutations = self._terms.permutations
        for _ in range(_STEPS_PER_MATRIX):
            rescore(score, anchor.permutation, self._blame, noise)
            values = np.empty(peel(matrix, score, *self._terms))
            for index in range(len(values)):
                permutation = permutations[index].copy()
                values[index] = value = yield permutation
                # Moving on a tie lets the search cross plateaus, such as the many numberings of one tree.
                if value <= anchor.value:
                    anchor = _Anchor(permutation, value)
            add_blame(self._blame, permutations, values, tie)
            backward(*self._terms, values, gradient)
            frank_wolfe_step(matrix, gradient, self._barrier, self._step_size)
        return anchor

    def _perturbed(self, permutation: Permutation) -> Permutation:
        """The first choice of a score that has forgotten some rows of `permutation`."""
        count = min(self._n, max(3, round(self._n * self._rng.uniform(*_FREED))))
        rows, score = self._rng.choice(self._n, count, replace=False), draw_score(self._n, permutation, self._rng)
        score[rows, permutation[rows]] -= 1
        return self._top(score)

    def _top(self, score: Matrix) -> Permutation:
        return cheapest(self._barrier - score)


@cache
def _compile_kernels() -> None:
    """Take a step on a tiny problem, so that the seconds of compiling come out of no run's budget."""
    proposals = _Search(np.zeros((2, 2)), 2, 0.1, np.random.default_rng(0)).proposals(None)
    next(proposals)
    for _ in range(3):
        proposals.send(0.0)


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

    The score ranks the best permutation first, and the other cells by how much worse the permutations that used them
    were. The matrix is drawn anew every 10 steps, and kept positive on the best permutation, so that rounding cannot
    lose it. A search that stalls frees a part of its permutation, and later starts afresh.

    Nothing is saved. The same seed repeats the same calls, so a cache inside `f` lets a search resume.

    Args:
        f: From an array of n integers to a finite number. Values are remembered, so it should be deterministic.
        n: The number of items, at most 2,000.
        init: A permutation to improve. It is tried first, so the result is never worse.
        max_evaluations: The most calls of `f`, also beside `max_seconds`. With None, only that limits the search.
        max_seconds: Time limit, checked after each call.
        target: Stop at a value this low.
        mask: (n, n). `f` sees only permutations with `mask[i, p[i]]` true for every i. A tree problem brings its own.
        max_terms: Where each decomposition is cut, at most 100. Later terms lie further from the best permutation.
        step_size: The share of the matrix that a Frank-Wolfe step moves.
        seed: With the same values of `f`, the same seed gives the same calls.
        progress: Show a progress bar on a long run.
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

    is_exhaustive = max_evaluations is not None and math.factorial(n) <= max_evaluations
    if is_exhaustive:
        source = _all_permutations(init, barrier)
    else:
        _compile_kernels()
        source = _Search(barrier, max_terms, step_size, np.random.default_rng(seed)).proposals(init)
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
        key = xxh3_128_intdigest(permutation.tobytes())
        if key in known:
            if is_late():
                return
            repeats += 1
        else:
            if len(known) == _REMEMBERED:
                known.clear()
            known[key] = yield permutation
            repeats = 0
        try:
            permutation = proposals.send(known[key])
        except StopIteration:
            return


def _all_permutations(init: Permutation | None, barrier: Matrix) -> Proposals:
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
    rows = barrier[np.arange(n), permutation].nonzero()[0]
    if rows.size:
        raise ValueError(f"`init[{rows[0]}]` is {permutation[rows[0]]}, which the mask forbids. Change one of the two.")
    return permutation


# A small network that learns to order items from the objective alone.


class OrderingNetwork(nn.Module):
    """From the features of n items, (..., n, in_features), to a doubly stochastic matrix of places by items.

    Each item is read beside the mean of all, so their order in the input does not matter.

    It serves one n, and no trees. It ends in Sinkhorn's scaling, where the paper uses a penalty.

    Args:
        n: The number of items.
        in_features: The number of an item's features.
        hidden_size: The width of the layers.
        seed: Random seed for the first weights.
    """

    def __init__(self, n: int, in_features: int, *, hidden_size: int = 64, seed: int = 0) -> None:
        super().__init__()
        for name, value in (("n", n), ("in_features", in_features), ("hidden_size", hidden_size)):
            COUNT.check(name, value)
        WHOLE.check("seed", seed)
        check_items(n)
        self._shape, width = (n, in_features), hidden_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._item = nn.Sequential(nn.Linear(in_features, width), nn.GELU(), nn.Linear(width, width))
            self._places = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, width), nn.GELU())
            self._places.append(nn.Linear(width, n))

    def forward(self, items: Tensor) -> Tensor:
        """From `items` of the shape (..., n, in_features) to matrices of the shape (..., n, n)."""
        own = self._item(items)
        context = own.mean(-2, keepdim=True)
        logits = self._places(torch.cat([own - context, context.expand_as(own)], -1))
        return sinkhorn(logits.transpose(-1, -2), max_steps=_SINKHORN_SWEEPS)

    @torch.no_grad()
    def predict(self, items: Any) -> Permutation:
        """The likeliest order p of one instance's `items`, (n, in_features): `p[i]` is the item in place i."""
        return cheapest(-_log(self(self._as_input("items", items))))

    def _as_input(self, name: str, items: Any) -> Tensor:
        return as_tensor(name, items, self._shape).to(next(self.parameters()))


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkResult(SolverResult):
    """`history["loss"]` is the mean extension of each step's batch.

    Attributes:
        network: The trained copy.
    """

    network: OrderingNetwork

    def _curves(self) -> Curves:
        return self._recorded("loss")


@torch.enable_grad()
def train_network(
    network: OrderingNetwork,
    sample: Callable[[np.random.Generator], tuple[Any, Objective]],
    *,
    max_steps: int | None = 500,
    max_seconds: float | None = None,
    seed: int = 0,
    batch_size: int = 16,
    max_terms: int = 5,
    learning_rate: float = 3e-3,
    progress: bool = True,
) -> NetworkResult:
    """Train a copy of `network` with Adam on the truncated extension. No solved instance is needed.

    The score is the network's own log-matrix plus Gumbel noise, so the terms are orders that it finds likely.

    Args:
        network: The start, which is left as it is.
        sample: Draws an instance from the generator it is given: the items' features, and a function of their order.
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        seed: Random seed for the instances and the noise.
        batch_size: Instances in a step.
        max_terms: Where each decomposition is cut, and so the calls of each instance's function.
        learning_rate: Adam's learning rate.
        progress: Show a progress bar on a long run.
    """
    check_callable("sample", sample, "a random generator")
    COUNT.check("batch_size", batch_size)
    WHOLE.check("seed", seed)
    POSITIVE.check("learning_rate", learning_rate)
    TERMS.check("max_terms", max_terms)
    run, rng = Run("Training the network", max_steps, max_seconds, progress), np.random.default_rng(seed)
    network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=learning_rate)
    for _ in run:
        items, objectives = zip(*(_instance(sample(rng)) for _ in range(batch_size)), strict=True)
        matrices = _FLOOR + network(torch.stack([network._as_input("sample(rng)[0]", each) for each in items]))
        scores = _log(matrices) + rng.gumbel(size=matrices.shape)
        losses = [extension(*each, max_terms=max_terms) for each in zip(objectives, matrices, scores, strict=True)]
        loss = torch.stack(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.record(loss=loss)
    return NetworkResult(network=network, **run.summary())


def _instance(drawn: Any) -> tuple[Any, Objective]:
    if not (isinstance(drawn, tuple | list) and len(drawn) == 2 and callable(drawn[1])):
        raise ValueError(f"`sample` must return the items' features and a function of their order, got {drawn!r:.80}.")
    if isinstance(drawn[1], Problem) and drawn[1].mask is not None:
        raise ValueError("`sample` returned a tree problem, but the network keeps to no mask. Use `minimize`.")
    return drawn[0], drawn[1]


def _log(matrix: Tensor) -> Any:
    return matrix.detach().cpu().double().clamp_min(1e-30).log().numpy()
