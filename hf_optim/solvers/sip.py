"""iDB-PD: minimise a worst case, under a constraint that must hold in every case."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_optim.solvers.common import Curves, Run, SolverResult, as_number, as_tensor, check_callable
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, SWITCH, WHOLE, one_of, optional

__all__ = ["Maximum", "SIPResult", "minimize", "robust_loss", "worst_case_weights"]

logger = get_logger(__name__)

_KINDS = ("proportional", "two_sided", "decaying", "theory")
# A shorter constraint gradient has no reliable direction, and λ would overflow.
_MIN_NORM = 1e-12
_DECAY = 1.001
_RESIDUALS = ("stationarity", "infeasibility", "slackness")
_DEFAULT_SHARE = 0.1


# The dynamic barrier. Throughout, a is the objective's gradient, b the constraint's, and the step is −γ(a + λb).


def inner(left: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    """The inner product of two lists of tensors, in at least float32."""
    parts = []
    for u, v in zip(left, right, strict=True):
        dtype = torch.promote_types(u.dtype, torch.float32)
        parts.append((u.to(dtype) * v.to(dtype)).sum().to(left[0].device))
    return sum(torch.stack(parts).tolist())


def multiplier(alignment: float, norm: float, speed: float) -> float:
    """The least λ ≥ 0 for which d = −a − λb has ⟨b, d⟩ ≤ −speed · ‖b‖, given `alignment` = ⟨a, b⟩ and `norm` = ‖b‖."""
    return max(0.0, speed * norm - alignment) / norm**2 if norm > _MIN_NORM else 0.0


def proportional_travel(violation: float, norm: float, share: float, most: float) -> float:
    """How far down b a step must go to remove `share` of the violation, to first order.

    Where the constraint holds it is negative: the step may use up that share of the slack.
    """
    return min(most, share * violation / max(norm, _MIN_NORM))


@dataclass(frozen=True)
class Barrier:
    """The schedule of the dynamic barrier. `minimize` describes its four kinds."""

    kind: str
    speed: float
    share: float
    step_size: float
    horizon: int | None

    def multiplier(self, step: int, violation: float, alignment: float, norm: float) -> float:
        if violation <= 0 and self.kind != "two_sided":
            return 0.0
        return multiplier(alignment, norm, self._speed_at(step, violation, norm))

    def _speed_at(self, step: int, violation: float, norm: float) -> float:
        if self.kind in ("proportional", "two_sided"):
            return proportional_travel(violation, norm, self.share, self.speed * self.step_size) / self.step_size
        scale = self.horizon ** (1 / 3) if self.kind == "theory" and self.horizon else 1.0
        return self.speed * scale / (step + 2) ** _DECAY


# Inner maxima.


@dataclass(frozen=True, eq=False)
class Maximum:
    """The maximum of `objective(x, y)` over y, as the `f` or the `constraint` of `minimize`.

    Args:
        objective: Smooth, and strongly concave in y. Otherwise ascent may miss the worst case.
        init: The first y.
        step_size: The step size of the ascent. At most 1/L, where L bounds the curvature in y.
        project: Gives the nearest allowed y. By default every y is allowed.
        inner_steps: Ascent steps after step k of x (from 0): a number, or a function of k. By default the paper's
            2⌈ln(k + 2)⌉ for `f` and 10⌈ln(k + 2)⌉ for a `constraint`.
        settling_steps: Ascent steps before the first step of x, and again at the answer, before it is reported.
        accelerated: Use Nesterov's momentum. `objective` is then also called a little outside the allowed set.
    """

    objective: Callable[[Any, Tensor], Tensor]
    init: Any
    _: KW_ONLY
    step_size: float
    project: Callable[[Tensor], Tensor] | None = None
    inner_steps: int | Callable[[int], int] | None = None
    settling_steps: int = 100
    accelerated: bool = False

    def __post_init__(self) -> None:
        check_callable("objective", self.objective, "x and y")
        if self.project is not None:
            check_callable("project", self.project, "y")
        as_tensor("init", self.init)
        POSITIVE.check("step_size", self.step_size)
        WHOLE.check("settling_steps", self.settling_steps)
        SWITCH.check("accelerated", self.accelerated)
        if not callable(self.inner_steps):
            optional(COUNT).check("inner_steps", self.inner_steps)


class _Term:
    """The objective or the constraint, with the worst case found so far if it is a `Maximum`."""

    def __init__(self, name: str, problem: Maximum | Callable[[Any], Tensor], steps_per_log: int) -> None:
        if not isinstance(problem, Maximum):
            check_callable(name, problem, "x, a `Maximum`")
        self._name, self._problem, self._steps_per_log = name, problem, steps_per_log
        self.case: Any = None
        if isinstance(problem, Maximum):
            self.case = _projected(problem, as_tensor("init", problem.init).detach().clone())

    def value_and_gradient(self, x: Any, leaves: list[Tensor]) -> tuple[float, list[Tensor]]:
        problem = self._problem
        with torch.enable_grad():
            value = problem.objective(x, self.case) if isinstance(problem, Maximum) else problem(x)
            return as_number(self._name, value), self._gradient(value, leaves, "x")

    def ascend(self, x: Any, step: int | None = None) -> None:
        """Update the worst case by gradient ascent at `x`. Without a `step`, take `settling_steps` steps."""
        problem = self._problem
        if not isinstance(problem, Maximum):
            return
        case = ahead = self.case
        for index in range(self._ascent_steps(problem, step)):
            ahead = ahead.detach().requires_grad_()
            with torch.enable_grad():
                value = problem.objective(x, ahead)
                as_number(self._name, value)
                (gradient,) = self._gradient(value, [ahead], "second argument")
            previous, case = case, _projected(problem, ahead.detach() + problem.step_size * gradient)
            ahead = case + index / (index + 3) * (case - previous) if problem.accelerated else case
        self.case = case

    def _ascent_steps(self, problem: Maximum, step: int | None) -> int:
        if step is None:
            return problem.settling_steps
        if not callable(problem.inner_steps):
            return problem.inner_steps or self._steps_per_log * math.ceil(math.log(step + 2))
        count = problem.inner_steps(step)
        WHOLE.check(f"inner_steps({step})", count)
        return count

    def _gradient(self, value: Any, leaves: list[Tensor], argument: str) -> list[Tensor]:
        has_graph = isinstance(value, Tensor) and value.requires_grad
        parts = torch.autograd.grad(value, leaves, allow_unused=True) if has_graph else ()
        if all(part is None for part in parts):
            raise ValueError(f"`{self._name}` has no gradient in its {argument}. Compute it from that, with torch.")
        return [torch.zeros_like(leaf) if part is None else part for leaf, part in zip(leaves, parts, strict=True)]


def _projected(problem: Maximum, case: Tensor) -> Tensor:
    if problem.project is None:
        return case
    return as_tensor("project(y)", problem.project(case), case.shape).detach()


# The robust loss.


def project_to_simplex(point: Tensor) -> Tensor:
    """The nearest vector whose entries are at least 0 and sum to 1."""
    # A shift changes nothing, and keeps huge entries from swallowing the 1 below.
    shifted = point.to(torch.promote_types(point.dtype, torch.float32)) - point.max()
    ordered = shifted.sort(descending=True).values
    thresholds = (ordered.cumsum(0) - 1) / torch.arange(1, len(point) + 1, device=point.device)
    return (shifted - thresholds[(ordered > thresholds).sum() - 1]).clamp(min=0).to(point.dtype)


def worst_case_weights(losses: Any, regularization: float) -> Tensor:
    """The weights at which `robust_loss` is attained, without a gradient.

    Args:
        losses: One for each row, (n,).
        regularization: κ, in the losses' own unit: a row whose loss is higher by that much gains the weight 1/n.
    """
    POSITIVE.check("regularization", regularization)
    losses = as_tensor("losses", losses, ("n",)).detach()
    losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
    # What lies 1 below the top gets no weight, and a tiny κ must not send it to −∞.
    return project_to_simplex(((losses - losses.max()) / (regularization * len(losses))).nan_to_num(0).clamp(min=-2))


def robust_loss(losses: Any, regularization: float) -> Tensor:
    """The maximum of Σ w · losses − (κn/2) · ‖w − 1/n‖² over weights w on the simplex, where κ is `regularization`.

    It is differentiable, and lies between the mean (large κ) and the largest loss (small κ). No single loss exceeds it
    by more than κ(n − 1)/2.

    Args:
        losses: One for each row, (n,).
        regularization: κ, as in `worst_case_weights`.

    Examples:
        >>> robust_loss([1.0, 2.0], 1.0).item()
        1.625
    """
    losses = as_tensor("losses", losses, ("n",))
    weights, count = worst_case_weights(losses, regularization), len(losses)
    return (weights * losses).sum() - regularization * count / 2 * (weights - 1 / count).square().sum()


# The outer loop.


@dataclass(frozen=True, kw_only=True, eq=False)
class SIPResult(SolverResult):
    """The iterate whose largest residual is smallest. `history` holds its six numbers for every iterate.

    Attributes:
        x: In the form of `init`.
        value: The objective f there.
        constraint: The constraint g there, which should be at most 0.
        multiplier: λ, the rate at which the objective would fall if the limit were eased.
        stationarity: ‖∇f + λ∇g‖.
        infeasibility: max(g, 0).
        slackness: |λg|.
        y: The objective's worst case, if it is a `Maximum`.
        w: The constraint's worst case, likewise.
        best_step: The steps taken before `x`.
        last_x: Where the run ended.
    """

    x: Any = field(repr=False)
    value: float
    constraint: float
    multiplier: float
    stationarity: float
    infeasibility: float
    slackness: float
    y: Tensor | None = field(repr=False)
    w: Tensor | None = field(repr=False)
    best_step: int
    last_x: Any = field(repr=False)

    def _curves(self) -> Curves:
        return self._recorded(*_RESIDUALS)


class _Iterate(NamedTuple):
    step: int
    point: list[Tensor]
    cases: tuple[Tensor | None, Tensor | None]
    direction: list[Tensor]
    is_stuck: bool
    metrics: dict[str, Any]

    @property
    def residual(self) -> float:
        return max(self.metrics[name] for name in _RESIDUALS)


def minimize(
    f: Maximum | Callable[[Any], Tensor],
    constraint: Maximum | Callable[[Any], Tensor],
    init: Any,
    *,
    step_size: float = 0.01,
    barrier: str = "proportional",
    speed: float = 1.0,
    share: float | None = None,
    tolerance: float = 1e-6,
    max_steps: int | None = 1000,
    max_seconds: float | None = None,
    progress: bool = True,
) -> SIPResult:
    """Minimise `f` subject to `constraint` ≤ 0. Neither need be convex in x.

    With the gradients a and b of the two, x moves by `step_size` times the d nearest to −a that has ⟨b, d⟩ ≤ −α‖b‖.
    Where the constraint g holds, d is −a. The `barrier` sets α at step k, of T in all:

    - "proportional": min(`speed`, `share` · g / (`step_size` · ‖b‖)), so that a step removes `share` of the violation;
    - "two_sided": the same, also where the constraint holds: there a step may use up `share` of the slack;
    - "decaying": `speed` / (k + 2)^1.001, as in the paper's experiments;
    - "theory": T^(1/3) times that, as in its theorem, which also wants a `step_size` of at most about T^(−1/3).

    The limit is approached from outside, so set it a little tight. "decaying" travels only about `step_size` · `speed`
    · ln T towards it, and can stall. Where the constraint is flat while violated, there is nothing to follow. The steps
    are plain gradient steps, which crawl on a network that needs Adam.

    Args:
        f: A `Maximum`, or a function from x to a scalar tensor, such as one that ends in `robust_loss`.
        constraint: The same.
        init: A tensor, or a mapping of tensors such as `dict(model.named_parameters())`. The functions get that form.
            Every tensor in it moves, whatever its `requires_grad`, so leave frozen ones out.
        step_size: γ.
        barrier: One of the four above.
        speed: The scale of α.
        share: The fraction of the violation that a step removes, for "proportional" and "two_sided". By default 0.1.
        tolerance: The run ends once no residual is above it. An answer that is more infeasible draws a warning.
        max_steps: Maximum number of steps. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a progress bar on a long run.
    """
    POSITIVE.check("step_size", step_size)
    one_of(*_KINDS).check("barrier", barrier)
    POSITIVE.check("speed", speed)
    NOT_NEGATIVE.check("tolerance", tolerance)
    if share is not None:
        POSITIVE_SHARE.check("share", share)
        if barrier in ("decaying", "theory"):
            raise ValueError(f"`share` has no effect with `barrier={barrier!r}`. Remove it.")
    if max_steps is None and barrier == "theory":
        raise ValueError("`barrier='theory'` needs to know the number of steps. Set `max_steps`.")
    run = Run("iDB-PD", max_steps, max_seconds, progress)
    rule = Barrier(barrier, speed, share or _DEFAULT_SHARE, step_size, max_steps)
    problem = _Problem(_Term("f", f, 2), _Term("constraint", constraint, 10), rule, init)

    best = now = problem.evaluate(problem.start, 0, settle=True)
    run.record(**now.metrics)
    has_warned = False
    for step in run:
        if now.is_stuck and not has_warned:
            logger.warning("After %d steps the constraint is violated but flat, so it cannot steer x.", step)
            has_warned = True
        now = problem.evaluate([x + step_size * d for x, d in zip(now.point, now.direction, strict=True)], step + 1)
        run.record(**now.metrics)
        best = min(best, now, key=lambda iterate: iterate.residual)
        if now.residual <= tolerance:
            run.stop("converged")

    # An ascent that lags would make the answer look better than it is.
    problem.objective.case, problem.constraint.case = best.cases
    best = problem.evaluate(best.point, best.step, settle=True)
    if best.metrics["infeasibility"] > tolerance:
        logger.warning(
            "The answer violates the constraint by %.3g. Take more steps, raise `speed` or lower `step_size`; or no x "
            "may satisfy it.",
            best.metrics["infeasibility"],
        )
    x, last_x, (y, w) = problem.shaped(best.point), problem.shaped(now.point), best.cases
    return SIPResult(x=x, y=y, w=w, best_step=best.step, last_x=last_x, **best.metrics, **run.summary())


class _Problem:
    def __init__(self, objective: _Term, constraint: _Term, barrier: Barrier, init: Any) -> None:
        """Holds x as a list of tensors, whether `init` is one tensor or a mapping."""
        self.objective, self.constraint, self._barrier = objective, constraint, barrier
        self._names = list(init) if isinstance(init, Mapping) else None
        if self._names == []:
            raise ValueError("`init` is empty. Give it at least one tensor.")
        if isinstance(init, list | tuple) and any(isinstance(part, Tensor) and part.requires_grad for part in init):
            raise ValueError("`init` is a list of parameters. Name them, as in `dict(model.named_parameters())`.")
        parts = {f"init[{name!r}]": init[name] for name in self._names} if self._names else {"init": init}
        self.start = [as_tensor(name, part).detach().clone() for name, part in parts.items()]
        if any(part.element_size() < 4 for part in self.start):
            raise ValueError("`init` is in half precision, where small steps round to nothing. Use float32 or float64.")

    def shaped(self, point: list[Tensor]) -> Any:
        return dict(zip(self._names, point, strict=True)) if self._names else point[0]

    def evaluate(self, point: list[Tensor], step: int, settle: bool = False) -> _Iterate:
        for side in (self.objective, self.constraint):
            side.ascend(self.shaped(point), None if settle else step - 1)
        leaves = [part.detach().requires_grad_() for part in point]
        value, a = self.objective.value_and_gradient(self.shaped(leaves), leaves)
        violation, b = self.constraint.value_and_gradient(self.shaped(leaves), leaves)
        norm = math.sqrt(inner(b, b))
        multiplier = self._barrier.multiplier(step, violation, inner(a, b), norm)
        direction = [-u - multiplier * v for u, v in zip(a, b, strict=True)]
        stationarity = math.sqrt(inner(direction, direction))
        if not math.isfinite(stationarity + norm):
            raise FloatingPointError(
                f"A gradient is not finite after {step} steps. Lower `step_size`, or make the functions smooth there."
            )
        metrics = {"value": value, "constraint": violation, "multiplier": multiplier, "stationarity": stationarity}
        metrics |= {"infeasibility": max(violation, 0.0), "slackness": abs(multiplier * violation)}
        cases = self.objective.case, self.constraint.case
        return _Iterate(step, point, cases, direction, violation > 0 and norm <= _MIN_NORM, metrics)
