"""Bandits that each pick one option and learn from one shared reward. They know nothing of training."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self


@dataclass(frozen=True)
class Rates:
    epsilon: float = 0.1
    ucb_weight: float = 0.5
    fast_rate: float = 0.3
    slow_rate: float = 0.1
    count_decay: float = 0.95


class Arm(NamedTuple):
    value: float = 0.0
    pulls: float = 0.0  # they fade, so that an option left alone looks uncertain again
    is_tried: bool = False


def upper_bounds(arms: Mapping[str, Arm], weight: float) -> dict[str, float]:
    log_total = math.log1p(math.fsum(arm.pulls for arm in arms.values()))
    return {
        name: arm.value + weight * math.sqrt(log_total / max(arm.pulls, 1e-300))  # pulls may fade to 0
        for name, arm in arms.items()
    }


def choose(arms: Mapping[str, Arm], rates: Rates, generator: random.Random) -> str:
    """An untried option if any; else any option with probability ε; else the one with the highest upper bound."""
    untried = [name for name, arm in arms.items() if not arm.is_tried]
    if untried or generator.random() < rates.epsilon:
        names = untried or list(arms)
        return names[int(generator.random() * len(names))]  # only `random()` is the same in every Python
    bounds = upper_bounds(arms, rates.ucb_weight)
    return max(bounds, key=bounds.__getitem__)


def credit(arms: Mapping[str, Arm], chosen: str, advantage: float, rates: Rates) -> dict[str, Arm]:
    """The fast average. Only the chosen option's value moves."""
    faded = {name: arm._replace(pulls=rates.count_decay * arm.pulls) for name, arm in arms.items()}
    value, pulls, _ = faded[chosen]
    return faded | {chosen: Arm(value + rates.fast_rate * (advantage - value), pulls + 1, True)}


class Agents:
    """`ask()` gives each agent's choice, and gives it again until `tell(reward)` has rewarded it."""

    def __init__(self, options: Mapping[str, Sequence[str]], rates: Rates, seed: int = 0) -> None:
        self.arms = {agent: dict.fromkeys(names, Arm()) for agent, names in options.items()}
        self.rates, self.seed = rates, seed
        self.baseline: float | None = None  # the slow average
        self.decisions = 0

    def ask(self) -> dict[str, str]:
        return {
            agent: choose(arms, self.rates, random.Random(f"{self.seed}/{agent}/{self.decisions}"))
            for agent, arms in self.arms.items()
        }

    def tell(self, reward: float) -> None:
        if not math.isfinite(reward):
            raise ValueError(f"The reward must be finite, got {reward}.")
        baseline = reward if self.baseline is None else self.baseline
        advantage = reward - baseline
        self.arms = {agent: credit(self.arms[agent], name, advantage, self.rates) for agent, name in self.ask().items()}
        self.baseline = baseline + self.rates.slow_rate * advantage
        self.decisions += 1

    def state_dict(self) -> dict[str, Any]:
        """Made of JSON's types."""
        arms = {agent: {name: arm._asdict() for name, arm in arms.items()} for agent, arms in self.arms.items()}
        return {**vars(self), "rates": asdict(self.rates), "arms": arms}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        agents = cls({}, Rates(**state["rates"]), state["seed"])
        agents.arms = {agent: {name: Arm(**arm) for name, arm in arms.items()} for agent, arms in state["arms"].items()}
        agents.baseline, agents.decisions = state["baseline"], state["decisions"]
        return agents
