"""The site as a PettingZoo environment, with an agent for each cabinet and each tower."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike, NDArray
from pettingzoo import ParallelEnv

from hf_optim.cooling._gymnasium import action_space, as_action, observation_space
from hf_optim.cooling._plant import Plant
from hf_optim.cooling._simulation import PENALTY, TEMPERATURE_LIMIT, Simulation
from hf_optim.cooling._workload import Workload


class LiquidCoolingParallelEnv(ParallelEnv[str, Any, Any]):
    """The agents `cabinet_0`, ... and `tower_0`, ... each see and set their own part of the `Layout`.

    The options are those of `LiquidCoolingEnv`. Under the reward "energy", a cabinet pays for its pump and its hot
    blades, and a tower for its fans and for an equal share of what all cabinets pay.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "liquid_cooling_v0", "render_modes": []}
    render_mode = None

    def __init__(
        self,
        *,
        plant: Plant | None = None,
        workload: Workload | None = None,
        reward: Literal["energy", "published"] = "energy",
        temperature_limit: float = TEMPERATURE_LIMIT,
        penalty: float = PENALTY,
        episode_steps: int | None = 200,
    ) -> None:
        options: dict[str, Any] = {"temperature_limit": temperature_limit, "penalty": penalty}
        self._site = Simulation(plant=plant, workload=workload, reward=reward, episode_steps=episode_steps, **options)
        self.layout, self._rng = self._site.layout, np.random.default_rng()
        self.possible_agents = self.layout.agents
        self.agents: list[str] = []
        self.state_space = observation_space(self.layout.observation_size)
        self._state = np.zeros(self.layout.observation_size, dtype=np.float32)
        self.observation_spaces = {agent: observation_space(len(part)) for agent, part in self._observations().items()}
        actions = self._by_agent(*self.layout.split_action(np.zeros(self.layout.action_size)))
        self.action_spaces = {agent: action_space(len(part)) for agent, part in actions.items()}

    def observation_space(self, agent: str) -> Box:
        """What `agent` observes, in °C and kW."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Box:
        """What `agent` sets, from −1 to 1."""
        return self.action_spaces[agent]

    def state(self) -> NDArray[np.float32]:
        """The whole site's observation."""
        return self._state.copy()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each agent's first observation of an episode, whose row `seed` decides, and its empty `info`.

        There are no `options`. PettingZoo's checker passes some, so they cannot be refused.
        """
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self._state, self.agents = self._site.reset(self._rng)[0], list(self.possible_agents)
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, ArrayLike]) -> tuple[Any, Any, Any, Any, Any]:
        """Run `actions` for 15 s. Returns observations, rewards, terminations, truncations and infos, by agent."""
        if not (agents := self.agents):
            raise RuntimeError("No episode is under way. Call `reset`.")
        if set(actions) != set(agents):
            raise ValueError(f"Give one action for each of {agents}; got {list(actions)}.")
        parts = [as_action(f"The action of {a}", actions[a], self.action_spaces[a].shape) for a in agents]
        step = self._site.step(np.concatenate(parts)[None])
        self._state, self.agents = step.observation[0], [] if step.is_over else agents
        rewards = self._by_agent(step.cabinet_rewards[0].tolist(), step.tower_rewards[0].tolist())
        powers = self._by_agent(step.readings.pump_power[0].tolist(), step.readings.fan_power[0].tolist())
        infos = {agent: {"power": power} for agent, power in powers.items()}
        return self._observations(), rewards, dict.fromkeys(agents, False), dict.fromkeys(agents, step.is_over), infos

    def close(self) -> None:
        """Close the plant."""
        self._site.plant.close()

    def _observations(self) -> dict[str, Any]:
        return self._by_agent(*self.layout.split_observation(self.state()))

    def _by_agent(self, cabinets: Any, towers: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, [*cabinets, *towers], strict=True))
