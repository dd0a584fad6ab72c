"""MaxUCB over arms that each have an inner tuner, whatever a trial is."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hf_optim.tuning.max_ucb import MaxUCB, check_enough_pulls
from hf_optim.tuning.recorder import Recorder
from hf_optim.tuning.space import Params, SamplerFactory, Space, plain
from hf_optim.tuning.study import Observation, Study
from hf_optim.utils.imports import require
from hf_optim.utils.options import COUNT, one_of

RunTrial = Callable[[str, Params, int], tuple[float, Callable[[Path], None] | None]]
# Optuna's 10 would leave most arms of a short search with nothing but random trials.
_RANDOM_TRIALS_BEFORE_TPE = 4


@dataclass(frozen=True)
class Arm:
    """A model class or method, with its own search space and inner tuner.

    Args:
        candidate: For `tune_max_ucb`, a function from a dict of parameters to a new trainer. For `MaxUCBSearchCV`, a
            scikit-learn estimator.
        space: For each parameter an Optuna distribution, a list of choices, or `{"low", "high", "log", "step"}`.
        sampler: "tpe", "random", or a function from a seed to an Optuna sampler.
    """

    candidate: Any
    space: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    sampler: str | SamplerFactory = "tpe"


class ArmSearch:
    """The loop of a MaxUCB search: the bandit picks an arm, and that arm's tuner picks its parameters."""

    def __init__(self, arms: Mapping[str, Arm], trials: int, alpha: float, burn_in: int, seed: int) -> None:
        is_mapping = isinstance(arms, Mapping) and len(arms) > 0
        if not is_mapping or not all(isinstance(name, str) and isinstance(arm, Arm) for name, arm in arms.items()):
            raise ValueError(f"`arms` must map each arm's name to an `Arm(candidate, space)`, got {arms!r}.")
        self._bandit = MaxUCB(len(arms), alpha, burn_in=burn_in)
        COUNT.check("trials", trials)
        check_enough_pulls("trials", trials, len(arms), burn_in)
        self.spaces = {name: Space(arm.space) for name, arm in arms.items()}
        self._samplers = {name: _sampler_factory(arm.sampler) for name, arm in arms.items()}
        self._names, self._trials, self._seed = list(arms), trials, seed

    @property
    def settings(self) -> dict[str, Any]:
        spaces = {name: space.describe() for name, space in self.spaces.items()}
        return {"searcher": "max_ucb", "arms": self._names, "space": spaces, "cost": "trials"}

    def run(self, recorder: Recorder, run_trial: RunTrial, reward: Callable[[float], float]) -> Study:
        observations = recorder.study.observations
        for seen in observations:
            self._tell(seen)
        size = sum(space.size for space in self.spaces.values())
        for trial in range(len(observations), int(min(self._trials, size))):
            number = self._bandit.ask()
            arm = self._names[number]
            # Failed trials get the lowest score, so that the inner tuner avoids them.
            lowest = min((seen.score for seen in observations if seen.score is not None), default=0.0)
            tried = [(s.point, lowest - 1 if s.score is None else s.score) for s in observations if s.arm == arm]
            point = self.spaces[arm].suggest(self._samplers[arm], (self._seed, number), tried)
            params = self.spaces[arm].params(point)
            outcome = recorder.attempt(f"trial {trial} ({arm})", partial(run_trial, arm, params, trial))
            score = None if outcome.value is None else float(reward(outcome.value))
            seen = Observation(
                trial, arm, plain(params), point, 1, outcome.value, score, 1, outcome.seconds, outcome.error
            )
            recorder.record(seen, outcome)
            self._tell(seen)
            del outcome  # or its model would stay in memory during the next trial
        is_exhausted = len(observations) >= size
        return recorder.finish("every configuration has been tried" if is_exhausted else "the budget is spent")

    def _tell(self, seen: Observation) -> None:
        number = self._names.index(str(seen.arm))
        self._bandit.tell(number, seen.score)
        if self._bandit.pulls[number] >= self.spaces[str(seen.arm)].size:
            self._bandit.retire(number)


def _sampler_factory(sampler: str | SamplerFactory) -> SamplerFactory:
    if callable(sampler):
        return sampler
    one_of("tpe", "random").check("sampler", sampler)
    samplers = require("optuna", extra="tuning", purpose="Tuning").samplers
    if sampler == "random":
        return samplers.RandomSampler
    return lambda seed: samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS_BEFORE_TPE)
