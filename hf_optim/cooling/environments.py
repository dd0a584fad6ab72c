"""The site as a Gymnasium environment with one agent, and as a PettingZoo environment with several."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray
from pettingzoo import ParallelEnv

from hf_optim.cooling.plant import Plant
from hf_optim.cooling.simulation import PENALTY, TEMPERATURE_LIMIT, Simulation
from hf_optim.cooling.workload import Workload
from hf_optim.utils.options import COUNT, optional

# Observations are °C and kW, and stay far inside this.
_OBSERVATION_BOUND = 10_000.0


def _observation_box(size: int) -> Box:
    return Box(-_OBSERVATION_BOUND, _OBSERVATION_BOUND, (size,), np.float32)


def _action_box(size: int) -> Box:
    return Box(-1.0, 1.0, (size,), np.float32)


def _as_action(name: str, action: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float64]:
    array = np.asarray(action, dtype=np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape} of its action space, got {array.shape}.")
    return array


def _refuse_options(options: Any) -> None:
    if options:
        raise ValueError(f"`reset` takes no options, got {options!r}. Give them when you make the environment.")


def _refuse_rendering(render_mode: Any) -> None:
    if render_mode is not None:
        raise TypeError("There is no `render_mode`. Draw a run with `plot_days`.")


class LiquidCoolingEnv(gymnasium.Env[Any, Any]):
    """`gymnasium.make("hf_optim.cooling:LiquidCooling-v0", ...)`. `Layout` describes its observations and actions.

    Episodes are truncated, and never terminate. `info` holds the site's `fan_power`, `pump_power` and `recovered_heat`
    in kW, and its `groups_over_limit`.

    The published reward of a cabinet is 6 − Σ |valve − load| + 3 · (1 − mean temperature), and that of a tower 1 − its
    mean fan power, with each quantity scaled to ±1. A `ReducedOrderPlant` is copied; any other plant serves one
    environment at a time.

    Args:
        plant: By default a `ReducedOrderPlant` with the workload's cabinets, or five.
        workload: By default generated, and the same each time.
        reward: "energy" is minus the kW of fans and pumps, minus `penalty` for each kelvin of each blade group above
            `temperature_limit`. "published" is the sum of the paper's rewards, which put no price on pumping.
        temperature_limit: In °C.
        penalty: In kW for each kelvin, under "energy" only.
        episode_steps: An episode starts at a random row of the workload. With None, it is the whole workload.
        render_mode: Only None.

    Attributes:
        layout: The site's size, and the places of its units' numbers.
    """

    def __init__(
        self,
        *,
        plant: Plant | None = None,
        workload: Workload | None = None,
        reward: Literal["energy", "published"] = "energy",
        temperature_limit: float = TEMPERATURE_LIMIT,
        penalty: float = PENALTY,
        episode_steps: int | None = 200,
        render_mode: None = None,
    ) -> None:
        _refuse_rendering(render_mode)
        options: dict[str, Any] = {"temperature_limit": temperature_limit, "penalty": penalty}
        self._site = Simulation(plant=plant, workload=workload, reward=reward, episode_steps=episode_steps, **options)
        self.layout = self._site.layout
        self.observation_space = _observation_box(self.layout.observation_size)
        self.action_space = _action_box(self.layout.action_size)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """The first observation of an episode, whose row `seed` decides, and an empty `info`. It has no `options`."""
        _refuse_options(options)
        super().reset(seed=seed)
        return self._site.reset(self.np_random)[0], {}

    def step(self, action: ArrayLike) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Run `action` for 15 seconds. Returns the observation, the reward, False, the truncation and `info`."""
        step = self._site.step(_as_action("The action", action, (self.layout.action_size,))[None])
        info = {name: values.item() for name, values in self._site.info(step.readings).items()}
        return step.observation[0], step.reward.item(), False, step.is_over, info

    def close(self) -> None:
        """Close the plant."""
        self._site.plant.close()


class LiquidCoolingVectorEnv(VectorEnv[Any, Any, Any]):
    """`gymnasium.make_vec` of the same name and options. Its episodes end together, and reset at the next step."""

    metadata: ClassVar[dict[str, Any]] = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(
        self, num_envs: int = 1, *, max_episode_steps: int | None = None, render_mode: None = None, **options: Any
    ) -> None:
        _refuse_rendering(render_mode)
        optional(COUNT).check("max_episode_steps", max_episode_steps)
        self._site = Simulation(num_envs, **options)
        if max_episode_steps is not None:  # as the `TimeLimit` that `gymnasium.make` would add
            self._site.episode_steps = min(self._site.episode_steps, max_episode_steps)
        self.num_envs, self.layout, self._is_over = num_envs, self._site.layout, False
        self.single_observation_space = _observation_box(self.layout.observation_size)
        self.single_action_space = _action_box(self.layout.action_size)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _refuse_options(options)
        super().reset(seed=seed)
        self._is_over = False
        return self._site.reset(self.np_random), {}

    def step(self, actions: ArrayLike) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = _as_action("The actions", actions, (self.num_envs, self.layout.action_size))
        all_false = np.zeros(self.num_envs, dtype=bool)
        if self._is_over:
            return self.reset()[0], np.zeros(self.num_envs), all_false, all_false.copy(), {}
        step = self._site.step(actions)
        self._is_over, info = step.is_over, self._site.info(step.readings)
        info |= {f"_{name}": ~all_false for name in info}  # Gymnasium's masks of who has each entry
        return step.observation, step.reward, all_false, all_false | step.is_over, info

    def close_extras(self, **kwargs: Any) -> None:
        self._site.plant.close()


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
        self.state_space = _observation_box(self.layout.observation_size)
        self._state = np.zeros(self.layout.observation_size, dtype=np.float32)
        self.observation_spaces = {agent: _observation_box(len(part)) for agent, part in self._observations().items()}
        actions = self._by_agent(*self.layout.split_action(np.zeros(self.layout.action_size)))
        self.action_spaces = {agent: _action_box(len(part)) for agent, part in actions.items()}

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
        agents = self.agents
        if not agents:
            raise RuntimeError("No episode is under way. Call `reset`.")
        if set(actions) != set(agents):
            raise ValueError(f"Give one action for each of {agents}; got {list(actions)}.")
        parts = [_as_action(f"The action of {a}", actions[a], self.action_spaces[a].shape) for a in agents]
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
