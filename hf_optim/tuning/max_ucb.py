"""MaxUCB: a bandit for the best single reward, not the best sum."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from typing import Any

from hf_optim.utils.files import VERSION_KEY, check_version
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, WHOLE, optional

_FORMAT_VERSION = 2
_FLOOR, _SPAN = 0.01, 0.98


def _rescaled(reward: float | None, lowest: float, highest: float) -> float:
    """Into [0.01, 0.99]. No reward, and rewards that are all equal, lie at the bottom."""
    if reward is None or highest <= lowest:
        return _FLOOR
    return _FLOOR + _SPAN * (reward - lowest) / (highest - lowest)


def _bonus(alpha: float, time: int, pulls: int) -> float:
    return (alpha * math.log(time) / pulls) ** 2


@dataclass
class _Arm:
    burnt: int = 0  # pulls during the burn-in; the name is stored
    pulls: int = 0  # after the burn-in, like `lowest` and `highest`
    lowest: float | None = None
    highest: float | None = None
    is_retired: bool = False

    def pull(self, reward: float | None, burn_in: int) -> None:
        if self.burnt < burn_in:
            self.burnt += 1
            return
        self.pulls += 1
        if reward is not None:
            seen = [value for value in (self.lowest, self.highest, reward) if value is not None]
            self.lowest, self.highest = min(seen), max(seen)


class MaxUCB:
    """Chooses which of several tuners gets the next trial (Balef et al., 2025, arXiv:2505.05226).

    After `min_trials` pulls of each arm, round t pulls the arm with the highest M + (alpha · ln t / n)², where n counts
    its pulls and M is its best reward, rescaled by the range of all rewards. The lowest index wins a tie. Trials
    count as equally costly.

    Args:
        n_arms: The number of arms.
        alpha: The weight of exploration. 0 is greedy; short searches like less, and long ones more.
        min_trials: The pulls that each arm gets, in turns, before the index decides. The paper's rule is 1, with which
            two unlucky pulls can end the best arm's chances.
        burn_in: Pulls of each arm that come before those and that the index ignores, for arms that improve slowly.
        horizon: The number of pulls planned. If given, exploration shrinks towards it: t is the rounds left.

    Examples:
        >>> bandit = MaxUCB(2)
        >>> for _ in range(20):
        ...     arm = bandit.ask()
        ...     bandit.tell(arm, [0.3, 0.7][arm])
        >>> bandit.pulls, bandit.best
        ([3, 17], (1, 0.7))
    """

    def __init__(
        self, n_arms: int, alpha: float = 0.5, *, min_trials: int = 3, burn_in: int = 0, horizon: int | None = None
    ) -> None:
        COUNT.check("n_arms", n_arms)
        NOT_NEGATIVE.check("alpha", alpha)
        COUNT.check("min_trials", min_trials)
        WHOLE.check("burn_in", burn_in)
        optional(COUNT).check("horizon", horizon)
        if horizon is not None:
            check_enough_pulls("horizon", horizon, n_arms, burn_in)
        self._options = {"n_arms": n_arms, "alpha": alpha, "burn_in": burn_in, "horizon": horizon}
        self._alpha, self._min_trials, self._burn_in, self._horizon = alpha, min_trials, burn_in, horizon
        self._arms = [_Arm() for _ in range(n_arms)]
        self._best: tuple[int, float] | None = None

    @property
    def pulls(self) -> list[int]:
        """The pulls of each arm, with its burn-in and its failures."""
        return [arm.burnt + arm.pulls for arm in self._arms]

    @property
    def best(self) -> tuple[int, float] | None:
        """The arm that gave the highest reward, and that reward; None while there is none."""
        return self._best

    def ask(self, running: Iterable[int] = ()) -> int:
        """The arm to pull next. Asking changes nothing.

        Args:
            running: The arm of each trial that has started and is not told yet. Each counts as a pull with no reward,
                which spreads parallel workers over the arms.
        """
        arms = [replace(arm) for arm in self._arms]
        for number in running:
            arms[self._checked(number)].pull(None, self._burn_in)
        active = {number: arm for number, arm in enumerate(arms) if not arm.is_retired}
        if not active:
            raise ValueError("Every arm is retired, so `ask` has none to choose. End the search.")
        if in_burn_in := [number for number, arm in active.items() if arm.burnt < self._burn_in]:
            return min(in_burn_in, key=lambda number: active[number].burnt)
        if too_few := [number for number, arm in active.items() if arm.pulls < self._min_trials]:
            return min(too_few, key=lambda number: active[number].pulls)
        seen = [reward for arm in arms for reward in (arm.lowest, arm.highest) if reward is not None] or [0.0]
        time = sum(arm.pulls for arm in arms) + 1
        if self._horizon is not None:
            time = max(self._horizon - sum(arm.burnt + arm.pulls for arm in arms), 1)
        index = {
            number: _rescaled(arm.highest, min(seen), max(seen)) + _bonus(self._alpha, time, arm.pulls)
            for number, arm in active.items()
        }
        return max(index, key=index.__getitem__)

    def tell(self, arm: int, reward: float | None) -> None:
        """Record a pull of `arm`. A higher `reward` is better; None, or one that is not finite, counts as a failure."""
        state = self._arms[self._checked(arm)]
        reward = None if reward is None or not math.isfinite(reward) else float(reward)
        if reward is not None and (self._best is None or reward > self._best[1]):
            self._best = int(arm), reward
        state.pull(reward, self._burn_in)

    def retire(self, arm: int) -> None:
        """Never ask for `arm` again, as when all its configurations have been tried."""
        self._arms[self._checked(arm)].is_retired = True

    def state_dict(self) -> dict[str, Any]:
        """The options and all that was learnt, as plain values that are fit for JSON."""
        arms = [asdict(arm) for arm in self._arms]
        options = {"options": dict(self._options), "min_trials": self._min_trials}
        return {VERSION_KEY: _FORMAT_VERSION, **options, "arms": arms, "best": self._best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, which `state_dict` of a bandit with the same options gave, with its `min_trials`."""
        check_version(state[VERSION_KEY], _FORMAT_VERSION, "This state of MaxUCB")
        if state["options"] != self._options:
            raise ValueError(f"This state is of a MaxUCB with {state['options']}. Build one with those options.")
        self._min_trials = state.get("min_trials", 1)  # version 1 had the paper's rule only
        self._arms = [_Arm(**arm) for arm in state["arms"]]
        self._best = state["best"] and (state["best"][0], state["best"][1])

    def _checked(self, number: int) -> int:
        if not isinstance(number, Integral) or not 0 <= number < len(self._arms):
            raise ValueError(f"`arm` must be a whole number from 0 to {len(self._arms) - 1}, got {number!r}.")
        return number


def check_enough_pulls(name: str, pulls: int, n_arms: int, burn_in: int) -> None:
    least = n_arms * (burn_in + 1)
    if pulls < least:
        raise ValueError(
            f"`{name}={pulls}` is too few: {n_arms} arms with `burn_in={burn_in}` need {least} before any choice is "
            f"made. Raise `{name}`, or use fewer arms."
        )
