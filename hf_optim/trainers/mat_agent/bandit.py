"""The paper's method, as we read it: four bandits choose each interval's recipe, and learn from one reward."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_optim.trainers.mat_agent.snapshot import copy_weights, restore_weights
from hf_optim.trainers.mat_agent.switching import Method, read_state, write_state
from hf_optim.utils.logging import get_logger
from hf_optim.utils.ranks import gather_over_ranks

logger = get_logger(__name__)
# A gain of this size earns three quarters of its term.
_LARGE_GAIN = 0.01
_FALLBACK_NAME = "mat_agent_fallback.safetensors"
_MAX_CONSECUTIVE_DIVERGENCES = 10


@dataclass(frozen=True)
class Rates:
    epsilon: float = 0.1
    ucb_weight: float = 0.5
    fast_rate: float = 0.3
    slow_rate: float = 0.1
    count_decay: float = 0.95


class Arm(NamedTuple):
    value: float = 0.0
    pulls: float = 0.0  # they decay, so that an option left alone looks uncertain again
    is_tried: bool = False


def _upper_bounds(arms: Mapping[str, Arm], weight: float) -> dict[str, float]:
    log_total = math.log1p(math.fsum(arm.pulls for arm in arms.values()))
    return {
        name: arm.value + weight * math.sqrt(log_total / max(arm.pulls, 1e-300))  # pulls may decay to 0
        for name, arm in arms.items()
    }


def _choose(arms: Mapping[str, Arm], rates: Rates, generator: random.Random) -> str:
    """An untried option if any; else any option with probability ε; else the one with the highest upper bound."""
    untried = [name for name, arm in arms.items() if not arm.is_tried]
    if untried or generator.random() < rates.epsilon:
        names = untried or list(arms)
        return names[int(generator.random() * len(names))]  # only `random()` is the same in every Python
    bounds = _upper_bounds(arms, rates.ucb_weight)
    return max(bounds, key=bounds.__getitem__)


def _update_arms(arms: Mapping[str, Arm], chosen: str, advantage: float, rates: Rates) -> dict[str, Arm]:
    """Decay all counts, and move the chosen option's value towards `advantage` (the fast average)."""
    decayed = {name: arm._replace(pulls=rates.count_decay * arm.pulls) for name, arm in arms.items()}
    value, pulls, _ = decayed[chosen]
    return decayed | {chosen: Arm(value + rates.fast_rate * (advantage - value), pulls + 1, True)}


class Agents:
    """`ask()` gives each agent's choice, and gives it again until `tell(reward)` has rewarded it."""

    def __init__(self, options: Mapping[str, Sequence[str]], rates: Rates, seed: int = 0) -> None:
        self.arms = {agent: dict.fromkeys(names, Arm()) for agent, names in options.items()}
        self.rates, self.seed = rates, seed
        self.baseline: float | None = None  # the slow average
        self.decisions = 0

    def ask(self) -> dict[str, str]:
        return {
            agent: _choose(arms, self.rates, random.Random(f"{self.seed}/{agent}/{self.decisions}"))
            for agent, arms in self.arms.items()
        }

    def tell(self, reward: float) -> None:
        if not math.isfinite(reward):
            raise ValueError(f"The reward must be finite, got {reward}.")
        baseline = reward if self.baseline is None else self.baseline
        advantage = reward - baseline
        self.arms = {
            agent: _update_arms(self.arms[agent], name, advantage, self.rates) for agent, name in self.ask().items()
        }
        self.baseline = baseline + self.rates.slow_rate * advantage
        self.decisions += 1

    def state_dict(self) -> dict[str, Any]:
        """The agents as plain values that are fit for JSON."""
        arms = {agent: {name: arm._asdict() for name, arm in arms.items()} for agent, arms in self.arms.items()}
        return {**vars(self), "rates": asdict(self.rates), "arms": arms}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        agents = cls({}, Rates(**state["rates"]), state["seed"])
        agents.arms = {agent: {name: Arm(**arm) for name, arm in arms.items()} for agent, arms in state["arms"].items()}
        agents.baseline, agents.decisions = state["baseline"], state["decisions"]
        return agents


# The reward.


class Measurement(NamedTuple):
    """The metrics of the validation set."""

    map: float
    rare_f1: float
    loss: float  # cross-entropy, whichever loss is being trained


class Weights(NamedTuple):
    map: float = 1.0
    rare_f1: float = 0.5
    stability: float = 1.0
    convergence: float = 0.8
    penalty: float = 0.2


def _has_diverged(after: Measurement, batch_losses: Sequence[float] = ()) -> bool:
    return not all(map(math.isfinite, (*after, *batch_losses)))


def stability(batch_losses: Sequence[float]) -> float:
    """1 / (1 + cv²). It depends neither on the scale of the losses nor, to the last bit, on their order."""
    mean = math.fsum(batch_losses) / len(batch_losses)
    variance = math.fsum((loss - mean) ** 2 for loss in batch_losses) / len(batch_losses)
    return 1 / (1 + variance / mean**2) if variance else 1.0


def convergence(before: float, after: float) -> float:
    """The relative decrease of the loss, within ±1."""
    return max((before - after) / before, -1.0) if before else -float(after > 0)


def reward(
    before: Measurement, after: Measurement, batch_losses: Sequence[float], cost: float, weights: Weights
) -> float:
    """R = tanh(ΔmAP / 0.01) + 0.5 tanh(Δrare F1 / 0.01) + stability + 0.8 convergence − 0.2 cost, by default.

    It is always finite: one NaN would freeze the agents for good.
    """
    if _has_diverged(after, batch_losses):
        return -weights.penalty * (cost + 1)
    return (
        weights.map * math.tanh((after.map - before.map) / _LARGE_GAIN)
        + weights.rare_f1 * math.tanh((after.rare_f1 - before.rare_f1) / _LARGE_GAIN)
        + weights.stability * stability(batch_losses)
        + weights.convergence * convergence(before.loss, after.loss)
        - weights.penalty * cost
    )


# The stored state.


@dataclass
class RunState:
    """What a checkpoint must hold beyond Trainer's own files."""

    agents: Agents
    before: Measurement | None = None  # of the weights with which this interval began
    batch_losses: list[float] = field(default_factory=list)  # this interval's, from all ranks
    scaler: dict[str, Any] | None = None  # the fp16 scaler as this interval began
    decisions: list[dict[str, Any]] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_state(folder, "bandit", {**vars(self), "agents": self.agents.state_dict()})

    @classmethod
    def load(cls, folder: Path) -> Self:
        with read_state(folder) as (_, content):
            agents, before = Agents.from_state_dict(content.pop("agents")), content.pop("before")
            return cls(agents, before and Measurement(*before), **content)


class Bandit(Method):
    """Rewards the agents after each interval, and applies their next choice. An interval that diverges is undone."""

    def __init__(self, trainer: Any, options: dict[str, list[str]], checkpoint: Path | None = None) -> None:
        super().__init__(trainer)
        rates = trainer.args._rates()
        if checkpoint is None:
            self.run = RunState(Agents(options, rates, gather_over_ranks(trainer.args.seed)[0]))
        else:
            self.run = RunState.load(checkpoint)
            self.run.agents.rates = rates  # the config's, not the checkpoint's
        self.choice, self._checkpoint = self.run.agents.ask(), checkpoint
        self._losses: list[Tensor] = []  # left on the device, so that no step waits for it
        self._fallback: dict[str, Tensor] = {}  # the weights with which this interval began

    @property
    def options(self) -> dict[str, list[str]]:
        return {agent: list(arms) for agent, arms in self.run.agents.arms.items()}

    @property
    def decisions(self) -> list[dict[str, Any]]:
        return self.run.decisions

    def details(self, step: int) -> dict[str, Any]:
        decisions = [decision for decision in self.decisions if decision["step"] <= step]
        return {"choices": {agent: dict(Counter(d[agent] for d in decisions).most_common()) for agent in self.options}}

    def record_loss(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())

    def gather_losses(self) -> None:
        if self._losses:
            ranks = gather_over_ranks(torch.stack(self._losses).tolist())
            self.run.batch_losses += [loss for losses in ranks for loss in losses]
            self._losses = []

    def save(self, folder: Path, resumable: bool) -> None:
        self.run.save(folder)
        if resumable and self.run.batch_losses:  # between intervals the model is its own fallback
            save_file(self._fallback, folder / _FALLBACK_NAME)

    def begin(self) -> None:
        if self._checkpoint is not None and (self._checkpoint / _FALLBACK_NAME).exists():
            self._fallback = load_file(self._checkpoint / _FALLBACK_NAME)
        else:
            self._fallback = copy_weights(self._trainer.model)
        self._apply()

    def end(self) -> None:
        self.gather_losses()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        # All ranks use rank 0's metrics: hosts may round differently, but must make the same choice.
        now = gather_over_ranks(Measurement(*(metrics[f"eval_{name}"] for name in Measurement._fields)))[0]
        if self.run.before is None:
            self._keep(now)
        else:
            self._decide(self.run.before, now)

    def _decide(self, before: Measurement, after: Measurement) -> None:
        trainer, run, args = self._trainer, self.run, self._trainer.args
        self.gather_losses()
        cost = sum(args._costs().get(option, 0.0) for option in self.choice.values())
        interval_reward = reward(before, after, run.batch_losses, cost, args._reward_weights())
        diverged = _has_diverged(after, run.batch_losses)
        run.agents.tell(interval_reward)
        run.decisions.append(
            {"step": trainer.state.global_step, **self.choice, "reward": interval_reward, "undone": diverged}
        )
        run.batch_losses = []
        self._log(self.choice, reward=interval_reward)
        if diverged:
            self._undo()
        else:
            self._keep(after)
        self.choice = run.agents.ask()
        self._apply()

    def _apply(self) -> None:
        choice, trainer = self.choice, self._trainer
        trainer.lr_scheduler.switch(choice["optimizer"], choice["schedule"], trainer.state.global_step)

    def _keep(self, measurement: Measurement) -> None:
        scaler = self._trainer.accelerator.scaler
        self.run.before, self.run.scaler = measurement, scaler and scaler.state_dict()
        self._fallback = copy_weights(self._trainer.model)

    def _undo(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        restore_weights(trainer.model, self._fallback)
        trainer.lr_scheduler.switching.reset_state()
        trainer._forget_thresholds()
        if trainer.accelerator.scaler and self.run.scaler:  # it has halved its scale at each bad step, perhaps to 0
            trainer.accelerator.scaler.load_state_dict(self.run.scaler)
        latest = [decision["undone"] for decision in self.run.decisions[-_MAX_CONSECUTIVE_DIVERGENCES:]]
        if all(latest) and (len(latest) == _MAX_CONSECUTIVE_DIVERGENCES or state.global_step >= state.max_steps):
            raise FloatingPointError(
                f"The loss was not finite in each of the last {len(latest)} intervals. Lower `learning_rate`, use bf16 "
                "for fp16, or check the training rows for NaN."
            )
        logger.warning("The interval up to step %d diverged with %s, and is undone.", state.global_step, self.choice)
