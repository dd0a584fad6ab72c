"""An inner maximum that is followed by projected gradient ascent."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from hf_optim._options import COUNT, POSITIVE, SWITCH, WHOLE, optional
from hf_optim.solvers._inputs import as_number, as_tensor, check_callable


@dataclass(frozen=True, eq=False)
class Maximum:
    """The maximum of `objective(x, y)` over y, as the `f` or the `constraint` of `minimize`.

    Args:
        objective: Smooth, and strongly concave in y. Otherwise ascent may miss the worst case.
        init: The first y.
        step_size: Of the ascent. At most 1/L, where L bounds the curvature in y.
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


class Side:
    """The objective or the constraint, with the worst case found so far if it is a `Maximum`."""

    def __init__(self, name: str, problem: Maximum | Callable[[Any], Tensor], steps_per_log: int) -> None:
        if not isinstance(problem, Maximum):
            check_callable(name, problem, "x, a `Maximum`")
        self._name, self._problem, self._steps_per_log = name, problem, steps_per_log
        self.case: Tensor | None = None
        if isinstance(problem, Maximum):
            self.case = _projected(problem, as_tensor("init", problem.init).detach().clone())

    def value_and_gradient(self, x: Any, leaves: list[Tensor]) -> tuple[float, list[Tensor]]:
        problem = self._problem
        with torch.enable_grad():
            value = problem.objective(x, self._case) if isinstance(problem, Maximum) else problem(x)
            return as_number(self._name, value), self._gradient(value, leaves, "x")

    def follow(self, x: Any, step: int | None = None) -> None:
        """Ascend at the x that `step` has reached; without one, settle."""
        problem = self._problem
        if not isinstance(problem, Maximum):
            return
        case = ahead = self._case
        for index in range(self._count(problem, step)):
            ahead = ahead.detach().requires_grad_()
            with torch.enable_grad():
                as_number(self._name, value := problem.objective(x, ahead))
                (gradient,) = self._gradient(value, [ahead], "second argument")
            previous, case = case, _projected(problem, ahead.detach() + problem.step_size * gradient)
            ahead = case + index / (index + 3) * (case - previous) if problem.accelerated else case
        self.case = case

    @property
    def _case(self) -> Tensor:
        assert self.case is not None
        return self.case

    def _count(self, problem: Maximum, step: int | None) -> int:
        if step is None:
            return problem.settling_steps
        if not callable(problem.inner_steps):
            return problem.inner_steps or self._steps_per_log * math.ceil(math.log(step + 2))
        WHOLE.check(f"inner_steps({step})", count := problem.inner_steps(step))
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
