"""MaxUCB as an Optuna sampler, for `Trainer.hyperparameter_search` and any other Optuna study."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.search_space import intersection_search_space
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hf_optim.tuning.arms import sampler_factory
from hf_optim.tuning.max_ucb import MaxUCB
from hf_optim.tuning.space import SamplerFactory, Space
from hf_optim.utils.logging import get_logger
from hf_optim.utils.options import WHOLE

logger = get_logger(__name__)


class MaxUCBSampler(BaseSampler):
    """An Optuna sampler in which `MaxUCB` picks one categorical parameter, and each choice has a tuner of its own.

    Pass it as `trainer.hyperparameter_search(hp_space, sampler=MaxUCBSampler("optim"), backend="optuna")`. It keeps
    no state but reads the study's trials, so it resumes from any storage, and serves parallel workers. A pruned trial
    counts with its last value, and a failed one as a pull with no reward. Very bad outliers are clipped.

    Args:
        arm: The name of the `suggest_categorical` whose choices are the arms. Each may have other parameters.
        sampler: The inner tuner: "gp", "tpe", "random", or a function from a seed to an Optuna sampler.
        seed: Random seed for the inner tuners.
        **bandit_kwargs: Options of `MaxUCB`, such as `alpha` and `min_trials`.
    """

    def __init__(self, arm: str, *, sampler: str | SamplerFactory = "gp", seed: int = 0, **bandit_kwargs: Any) -> None:
        if not isinstance(arm, str):
            raise ValueError(f"`arm` must be the name of a categorical parameter, such as 'optim'; got {arm!r}.")
        WHOLE.check("seed", seed)
        MaxUCB(1, **bandit_kwargs)  # which checks them
        self._arm, self._sampler, self._seed, self._bandit_kwargs = arm, sampler_factory(sampler), seed, bandit_kwargs

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        """Every parameter that a trial of `study` has asked for, as `trial` may take any branch."""
        if len(study.directions) > 1:
            raise ValueError("MaxUCB follows one metric. Give the study a single `direction`.")
        trials = study.get_trials(deepcopy=False)
        space = {name: entry for other in trials for name, entry in other.distributions.items()}
        has_asked = self._arm in space or any(other.state == TrialState.COMPLETE for other in trials)
        if has_asked and not isinstance(space.get(self._arm), CategoricalDistribution):
            raise ValueError(
                f"The arms are the choices of `trial.suggest_categorical({self._arm!r}, ...)`, which the space does "
                f"not call. Add that, or choose `arm` from its parameters: {sorted(space)}."
            )
        return space

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """The arm for `trial`, and those of its parameters in `search_space` that all its trials in `study` had."""
        if not isinstance(arms := search_space.get(self._arm), CategoricalDistribution):
            return {}
        others = [t for t in study.get_trials(deepcopy=False) if t.number != trial.number and self._arm in t.params]
        by_arm = [[t for t in others if t.params[self._arm] == choice] for choice in arms.choices]
        rewards = _rewards(others, study.direction)
        # `enqueue_trial` may have fixed the arm.
        given = trial.system_attrs.get("fixed_params", {}) | trial.params
        if self._arm in given:
            number = int(arms.to_internal_repr(given[self._arm]))
        else:
            number = self._pull(arms, others, by_arm, rewards)
        return {**self._suggest(by_arm[number], rewards, trial.number), self._arm: arms.choices[number]}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """A random value of `param_distribution` for `trial`, if `study` does not know `param_name` in its arm yet."""
        seed = np.random.default_rng([self._seed, trial.number, *param_name.encode()]).integers(2**31)
        return RandomSampler(int(seed)).sample_independent(study, trial, param_name, param_distribution)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        """Warn once if `trial`, which ends in `state` with `values`, is the fifth of `study` and all five are equal."""
        earlier = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if state == TrialState.COMPLETE and len(earlier) == 4 and all(t.values == list(values or ()) for t in earlier):
            logger.warning(
                "The first five trials all scored the same. Unless a later one differs there is no winner, though "
                "Optuna names one. Check that the parameters reach the trainer, or choose a finer metric."
            )

    def _pull(
        self,
        arms: CategoricalDistribution,
        others: list[FrozenTrial],
        by_arm: list[list[FrozenTrial]],
        rewards: dict[int, float],
    ) -> int:
        bandit, running = MaxUCB(len(by_arm), **self._bandit_kwargs), []
        for other in others:
            number = int(arms.to_internal_repr(other.params[self._arm]))
            if other.state.is_finished():
                bandit.tell(number, rewards.get(other.number))
            else:
                running.append(number)
        used_up = [number for number, own in enumerate(by_arm) if self._is_used_up(own)]
        if len(used_up) < len(by_arm):  # else Optuna still wants a trial, which will be a repeat
            for number in used_up:
                bandit.retire(number)
        return bandit.ask(running)

    def _is_used_up(self, own: list[FrozenTrial]) -> bool:
        """Whether an arm without branches has tried its whole grid."""
        finished = [t for t in own if t.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        if not finished or any(t.distributions != finished[0].distributions for t in finished):
            return False
        entries = self._without_arm(finished[0].distributions)
        return len({tuple(t.params[name] for name in entries) for t in finished}) >= Space(entries).size

    def _suggest(self, own: list[FrozenTrial], rewards: dict[int, float], number: int) -> dict[str, Any]:
        entries = self._without_arm(intersection_search_space(own, include_pruned=True))
        # Failed trials get the lowest reward, so that the inner tuner avoids them.
        failed = min(rewards.values(), default=0.0) - 1
        space, tried = Space(entries), []
        for other in own:
            if all(other.distributions.get(name) == entry for name, entry in entries.items()):
                point = {name: _coordinate(other.params[name], entry) for name, entry in entries.items()}
                tried.append((point, rewards.get(other.number, failed) if other.state.is_finished() else None))
        if len({tuple(point.values()) for point, _ in tried}) >= space.size:
            return {}
        point = space.suggest(self._sampler, (self._seed, number), tried)
        return {name: entries[name].to_external_repr(x) for name, x in point.items()}

    def _without_arm(self, distributions: dict[str, BaseDistribution]) -> dict[str, BaseDistribution]:
        return {name: entry for name, entry in distributions.items() if name != self._arm}


def _coordinate(value: Any, distribution: BaseDistribution) -> float:
    """As in a `Point`."""
    return int(distribution.to_internal_repr(value)) if isinstance(distribution, CategoricalDistribution) else value


def _rewards(trials: Sequence[FrozenTrial], direction: StudyDirection) -> dict[int, float]:
    """By the trial's number, higher being better. One diverged loss would flatten all other differences."""
    sign = 1 if direction == StudyDirection.MAXIMIZE else -1
    rewards = {t.number: sign * t.value for t in trials if t.value is not None and math.isfinite(t.value)}
    if not rewards:
        return {}
    lower, upper = np.quantile(list(rewards.values()), [0.25, 0.75])
    fence = lower - 3 * (upper - lower) if upper > lower else -math.inf
    return {number: float(max(reward, fence)) for number, reward in rewards.items()}
