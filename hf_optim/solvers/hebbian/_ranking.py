"""Several output neurons, which sort the inputs by their rates."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_optim._options import COUNT, one_of, optional
from hf_optim.solvers._inputs import Array, as_array
from hf_optim.solvers._result import SolverResult
from hf_optim.solvers._run import Run
from hf_optim.solvers.hebbian._checks import check_runs, check_step_size, not_negative
from hf_optim.solvers.hebbian._learning import STEPS
from hf_optim.solvers.hebbian._rule import TINY, draw_signal, joint_step, normalised, record_interval

_JOINT_STEPS = 40_000


@dataclass(frozen=True, kw_only=True, eq=False)
class RankingResult(SolverResult):
    """What each run has learned. The history holds `value` at the start and at up to 200 even steps.

    Attributes:
        order: (runs, outputs), each output's most likely trigger. With "joint", two outputs may share one.
        probabilities: (runs, outputs, d), the matrix P.
        weights: (runs, outputs, d). Each output's sum to 1.
        value: (runs,), the error ½‖P − I‖², where I gives output j the input of the j-th highest rate.
    """

    order: NDArray[np.intp]
    probabilities: Array
    weights: Array
    value: Array


def rank(
    rates: Any,
    *,
    method: str = "sequential",
    outputs: int | None = None,
    step_size: Any = None,
    noise: float = 1.0,
    runs: int = 1,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> RankingResult:
    """From equal weights, train output j to settle on the input with the j-th highest rate.

    Args:
        rates: (d,), all positive.
        method: With "sequential", each output in turn runs the rule of `learn` on the inputs that are still free, and
            takes its most likely trigger. With "joint", all learn at once, and each change is made orthogonal to the
            weights of the earlier outputs.
        outputs: How many places to fill; by default d.
        step_size: One, or one for each output. By default 0.01, or for "joint" falling evenly from 0.001 to half that.
        noise: As in `learn`.
        runs: Independent repeats. runs · outputs · d is at most 2 million.
        max_steps: In all; "sequential" shares them out evenly. By default 2,000 an output, or for "joint" 40,000.
        max_seconds: For all runs together; "sequential" shares them out too. Outputs that it has still not reached keep
            their first weights.
        seed: Of the draws.
        progress: Show a bar on a long run.
    """
    rates = not_negative("rates", rates, ("d",))
    if not rates.all():
        raise ValueError(f"`rates` is 0 at [{rates.argmin()}]. A silent input cannot be ranked; remove it.")
    one_of("sequential", "joint").check("method", method)
    optional(COUNT).check("outputs", outputs)
    optional(COUNT).check("max_steps", max_steps)
    d, outputs, is_joint = len(rates), outputs or len(rates), method == "joint"
    steps = max_steps or (_JOINT_STEPS if is_joint else STEPS * outputs)
    if outputs > d:
        raise ValueError(f"`outputs` is {outputs}, but there are only {d} inputs.")
    if steps < outputs and not is_joint:
        raise ValueError(f"`max_steps` is {steps}, but each of the {outputs} outputs needs a step.")
    check_runs(runs, outputs * d, seed)
    sizes = _step_sizes(step_size, outputs, is_joint, noise)

    run, rng = Run("Hebbian ranking", steps, max_seconds, progress), np.random.default_rng(seed)
    rates, weights = rates[:, None] / rates.max(), np.full((outputs, d, runs), 1 / d)
    interval = record_interval(steps, runs)
    run.record(value=_error(rates, weights))
    output = 0
    for step in run:
        if is_joint:
            weights = joint_step(weights, sizes * weights * draw_signal(rng, rates * weights, noise))
        else:
            is_late = max_seconds is not None and run.seconds * outputs >= (output + 1) * max_seconds
            if step * outputs // steps > output or (is_late and step and output + 1 < outputs):
                output += 1
                weights[output:, (rates * weights[output - 1]).argmax(0), np.arange(runs)] = 0
            own = weights[output]
            changed = own * (1 + sizes[output] * draw_signal(rng, rates * own, noise))
            weights[output] = np.maximum(normalised(changed), TINY * (own > 0))
        if run.steps % interval == 0:
            run.record(value=_error(rates, weights))
    value = _error(rates, weights)
    if run.steps % interval:
        run.record(value=value)
    p, weights = (normalised(array).transpose(2, 0, 1) for array in (rates * weights, weights))
    return RankingResult(order=p.argmax(2), probabilities=p, weights=weights, value=value, **run.summary())


def _step_sizes(step_size: Any, outputs: int, is_joint: bool, noise: float) -> Array:
    if step_size is None:
        step_size = np.linspace(1e-3, 5e-4, outputs) if is_joint else 0.01
    sizes = as_array("step_size", step_size, (outputs,) if np.ndim(step_size) else ())
    for size in (sizes.min(), sizes.max()):
        check_step_size(float(size), noise)
    return np.broadcast_to(sizes, outputs)[:, None, None]


def _error(rates: Array, weights: Array) -> Array:
    difference = normalised(rates * weights)
    difference[np.arange(len(weights)), np.argsort(-rates[:, 0], kind="stable")[: len(weights)]] -= 1
    return np.square(difference).sum((0, 1)) / 2
