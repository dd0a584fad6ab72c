"""The outer loop of iDB-PD."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hf_optim._logging import get_logger
from hf_optim._options import NOT_NEGATIVE, POSITIVE, POSITIVE_SHARE, one_of
from hf_optim.solvers._inputs import as_tensor
from hf_optim.solvers._result import Curves, SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.sip._barrier import FLAT, KINDS, Barrier, inner
from hf_optim.solvers.sip._maximum import Maximum, Side

logger = get_logger(__name__)

RESIDUALS = ("stationarity", "infeasibility", "slackness")
_DEFAULT_SHARE = 0.1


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
        return self._recorded(*RESIDUALS)


class _Iterate(NamedTuple):
    step: int
    point: list[Tensor]
    cases: tuple[Tensor | None, Tensor | None]
    direction: list[Tensor]
    is_stuck: bool
    numbers: dict[str, Any]

    @property
    def residual(self) -> float:
        return max(self.numbers[name] for name in RESIDUALS)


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
    - "two_sided": the same, and inside the limit too, where a step may use up `share` of the room;
    - "decaying": `speed` / (k + 2)^1.001, as in the paper's experiments;
    - "theory": T^(1/3) times that, as in its theorem, which also wants a `step_size` of at most about T^(−1/3).

    Args:
        f: A `Maximum`, or a function from x to a scalar tensor, such as one that ends in `robust_loss`.
        constraint: The same.
        init: A tensor, or a mapping of tensors such as `dict(model.named_parameters())`. The functions get that form.
            Every tensor in it moves, whatever its `requires_grad`, so leave frozen ones out.
        step_size: γ.
        barrier: One of the four above.
        speed: The scale of α.
        share: Of "proportional" and "two_sided"; by default 0.1.
        tolerance: The run ends once no residual is above it. An answer that is more infeasible draws a warning.
        max_steps: The budget. With None, only `max_seconds` limits the run.
        max_seconds: Stop after the step that passes this time.
        progress: Show a bar on a long run.
    """
    POSITIVE.check("step_size", step_size)
    one_of(*KINDS).check("barrier", barrier)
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
    problem = _Problem(Side("f", f, 2), Side("constraint", constraint, 10), rule, init)

    best = now = problem.visit(problem.start, 0, settle=True)
    run.record(**now.numbers)
    has_warned = False
    for step in run:
        if now.is_stuck and not has_warned:
            logger.warning("After %d steps the constraint is violated but flat, so it cannot steer x.", step)
            has_warned = True
        now = problem.visit([x + step_size * d for x, d in zip(now.point, now.direction, strict=True)], step + 1)
        run.record(**now.numbers)
        best = min(best, now, key=lambda iterate: iterate.residual)
        if now.residual <= tolerance:
            run.stop("converged")

    # An ascent that lags would make the answer look better than it is.
    problem.objective.case, problem.constraint.case = best.cases
    best = problem.visit(best.point, best.step, settle=True)
    if best.numbers["infeasibility"] > tolerance:
        logger.warning(
            "The answer violates the constraint by %.3g. Take more steps, raise `speed` or lower `step_size`; or no x "
            "may satisfy it.",
            best.numbers["infeasibility"],
        )
    x, last_x, (y, w) = problem.shaped(best.point), problem.shaped(now.point), best.cases
    return SIPResult(x=x, y=y, w=w, best_step=best.step, last_x=last_x, **best.numbers, **run.summary())


class _Problem:
    def __init__(self, objective: Side, constraint: Side, barrier: Barrier, init: Any) -> None:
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

    def visit(self, point: list[Tensor], step: int, settle: bool = False) -> _Iterate:
        for side in (self.objective, self.constraint):
            side.follow(self.shaped(point), None if settle else step - 1)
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
        numbers = {"value": value, "constraint": violation, "multiplier": multiplier, "stationarity": stationarity}
        numbers |= {"infeasibility": max(violation, 0.0), "slackness": abs(multiplier * violation)}
        cases = self.objective.case, self.constraint.case
        return _Iterate(step, point, cases, direction, violation > 0 and norm <= FLAT, numbers)
