"""MaxUCB over arms that each have an inner tuner, whatever a trial is."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from hf_optim.tuning.max_ucb import MaxUCB, check_enough_pulls
from hf_optim.tuning.recorder import Recorder
from hf_optim.tuning.space import Params, SamplerFactory, Space, SpaceLike, Tried, import_optuna
from hf_optim.tuning.storage import Job
from hf_optim.tuning.study import Study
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
        space: For each parameter an Optuna distribution, a list of choices, or `{"low", "high", "log", "step"}`. Or
            an `hp_space`, as `Trainer.hyperparameter_search` takes it.
        sampler: "gp" (the default), "tpe", "random", or a function from a seed to an Optuna sampler.
    """

    candidate: Any
    space: SpaceLike = field(default_factory=dict)
    _: KW_ONLY
    sampler: str | SamplerFactory | None = None


class ArmSearch:
    """The loop of a MaxUCB search: the bandit picks an arm, and that arm's tuner picks its parameters."""

    def __init__(
        self, arms: Mapping[str, Arm], trials: int, alpha: float, burn_in: int, seed: int, min_trials: int | None = None
    ) -> None:
        is_mapping = isinstance(arms, Mapping) and len(arms) > 0
        if not is_mapping or not all(isinstance(name, str) and isinstance(arm, Arm) for name, arm in arms.items()):
            raise ValueError(f"`arms` must map each arm's name to an `Arm(candidate, space)`, got {arms!r}.")
        options = {} if min_trials is None else {"min_trials": min_trials}
        self._new_bandit = partial(MaxUCB, len(arms), alpha, burn_in=burn_in, **options)
        self._new_bandit()  # which checks them
        COUNT.check("trials", trials)
        check_enough_pulls("trials", trials, len(arms), burn_in)
        self.spaces = {name: Space(arm.space) for name, arm in arms.items()}
        self._samplers = {name: sampler_factory(arm.sampler) for name, arm in arms.items() if arm.sampler is not None}
        self._names, self._trials, self._seed = list(arms), trials, seed

    @property
    def settings(self) -> dict[str, Any]:
        spaces = {name: space.describe() for name, space in self.spaces.items()}
        return {"searcher": "max_ucb", "arms": self._names, "space": spaces, "cost": "trials"}

    def run(self, recorder: Recorder, run_trial: RunTrial, reward: Callable[[float], float]) -> Study:
        study = recorder.study
        for job in recorder.jobs(partial(self._choose, study)):
            arm = str(job.arm)
            params = self.spaces[arm].params(job.point)
            recorder.run(job, params, f"trial {job.trial} ({arm})", partial(run_trial, arm, params, job.trial), reward)
        is_exhausted = len(study.observations) >= self._size
        return recorder.finish("every configuration has been tried" if is_exhausted else "the budget is spent")

    @property
    def _size(self) -> float:
        return sum(space.size for space in self.spaces.values())

    def _choose(self, study: Study, running: list[Job]) -> Job | None:
        """It depends on nothing but the arguments, so any worker would choose the same."""
        # Failed trials get the lowest score, so that the inner tuner avoids them.
        failed = min((seen.score for seen in study.observations if seen.score is not None), default=0.0) - 1
        tried: dict[str | None, list[Tried]] = {name: [] for name in self._names}
        for seen in study.observations:
            tried[seen.arm].append((seen.point, failed if seen.score is None else seen.score))
        for job in running:
            tried[job.arm].append((job.point, None))
        taken = {seen.trial for seen in study.observations} | {job.trial for job in running}
        if len(taken) >= min(self._trials, self._size):
            return None

        former = {"min_trials": 1} if study._has_former_defaults else {}
        bandit = self._new_bandit(**{**former, **self._new_bandit.keywords})
        for seen in study.observations:
            bandit.tell(self._names.index(str(seen.arm)), seen.score)
        for number, name in enumerate(self._names):
            if len(tried[name]) >= self.spaces[name].size:
                bandit.retire(number)
        number = bandit.ask([self._names.index(str(job.arm)) for job in running])
        arm = self._names[number]
        sampler = self._samplers.get(arm) or sampler_factory("tpe" if study._has_former_defaults else "gp")
        point = self.spaces[arm].suggest(sampler, (self._seed, number), tried[arm])
        # A killed worker's number is free again.
        return Job(next(trial for trial in count() if trial not in taken), arm, point, segment=1, cost=1)


def sampler_factory(sampler: str | SamplerFactory) -> SamplerFactory:
    if callable(sampler):
        return sampler
    one_of("gp", "tpe", "random").check("sampler", sampler)
    samplers = import_optuna().samplers
    if sampler == "gp":
        from hf_optim.tuning.arm_sampler import ArmSampler  # it needs Optuna, which `Arm` does not

        return ArmSampler
    if sampler == "random":
        return samplers.RandomSampler
    return lambda seed: samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS_BEFORE_TPE)
