"""A batch of sites under a workload, with observations and rewards. Every environment is a thin layer over it."""

import copy
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_optim._options import COUNT, NOT_NEGATIVE, NUMBER, one_of, optional
from hf_optim.cooling._layout import Layout, observe
from hf_optim.cooling._physics import Array
from hf_optim.cooling._plant import Controls, Plant, Readings, ReducedOrderPlant
from hf_optim.cooling._rewards import energy_rewards, published_rewards, with_cabinets_share
from hf_optim.cooling._workload import Workload, generate_workload

TEMPERATURE_LIMIT, PENALTY = 50.0, 5.0  # °C, and kW for each kelvin over it
_GENERATED_DAYS = 14
_LAST_TO_RESET: "WeakValueDictionary[int, Simulation]" = WeakValueDictionary()


class Transition(NamedTuple):
    observation: NDArray[np.float32]  # [E, observation_size]
    reward: Array  # [E], the site's: the sum of its units' own
    cabinet_rewards: Array  # [E, C]
    tower_rewards: Array  # [E, T]; under "energy", with a share of the cabinets'
    is_over: bool  # all episodes of the batch end together
    controls: Controls
    readings: Readings


def refuse_idle(reward: str, **is_changed: bool) -> None:
    """Takes the energy reward's options, by whether each differs from its default."""
    for name in (name for name, changed in is_changed.items() if changed and reward == "published"):
        raise ValueError(f"`{name}` changes nothing under `reward='published'`. Remove it, or use 'energy'.")


class Simulation:
    """See `LiquidCoolingEnv` for the arguments."""

    def __init__(
        self,
        count: int = 1,
        *,
        plant: Plant | None = None,
        workload: Workload | None = None,
        reward: Literal["energy", "published"] = "energy",
        temperature_limit: float = TEMPERATURE_LIMIT,
        penalty: float = PENALTY,
        episode_steps: int | None = 200,
    ) -> None:
        COUNT.check("num_envs", count)
        one_of("energy", "published").check("reward", reward)
        NUMBER.check("temperature_limit", temperature_limit)
        NOT_NEGATIVE.check("penalty", penalty)
        refuse_idle(reward, penalty=penalty != PENALTY)
        optional(COUNT).check("episode_steps", episode_steps)
        if not isinstance(workload, Workload | None):
            raise TypeError(f"`workload` must be a `Workload`, such as `read_workload(path)`; got {workload!r:.80}.")
        if not (plant is None or isinstance(plant, Plant)):
            raise TypeError(f"`plant` must be a `Plant`, such as `ReducedOrderPlant()`; got {plant!r:.80}.")
        self.plant = plant or ReducedOrderPlant(5 if workload is None else workload.cabinets)
        if type(self.plant) is ReducedOrderPlant:  # a vector wrapper hands the same one to each environment
            self.plant = copy.copy(self.plant)
        days = 1 if episode_steps is None else _GENERATED_DAYS
        self.workload = workload or generate_workload(self.plant.cabinets, days=days)
        if self.workload.cabinets != self.plant.cabinets:
            raise ValueError(
                f"The workload is for {self.workload.cabinets} cabinets, and the plant has {self.plant.cabinets}. "
                "Give both the same `cabinets`."
            )
        self.count, self.layout = count, Layout(self.plant.cabinets, self.plant.towers)
        self.episode_steps = episode_steps or len(self.workload)
        self._starts_anywhere = episode_steps is not None
        self._reward, self._limit, self._penalty = reward, temperature_limit, penalty
        self._rows: NDArray[np.int64] | None = None
        self._steps = 0

    def reset(self, rng: np.random.Generator) -> NDArray[np.float32]:
        self._rows, self._steps = rng.integers(len(self.workload) if self._starts_anywhere else 1, size=self.count), 0
        _LAST_TO_RESET[id(self.plant)] = self
        return self._observe(self.plant.reset(self.count), self._rows)

    def step(self, action: ArrayLike) -> Transition:
        """`action` is [E, action_size]. A workload starts over where it ends."""
        if self._rows is None:
            raise RuntimeError("Call `reset` before `step`.")
        if _LAST_TO_RESET.get(id(self.plant), self) is not self:
            raise RuntimeError("Another environment has reset this one's `plant`. Give each a plant of its own.")
        controls, loads = self.layout.decode(action), self._loads
        readings = self.plant.step(controls, loads, self._wet_bulb)
        self._rows, self._steps = (self._rows + 1) % len(self.workload), self._steps + 1
        if self._reward == "published":
            cabinets, towers = published_rewards(readings, controls, loads)
        else:
            cabinets, towers = energy_rewards(readings, self._limit, self._penalty)
        total = cabinets.sum(1) + towers.sum(1)
        towers = with_cabinets_share(cabinets, towers) if self._reward == "energy" else towers
        observation, is_over = self._observe(readings, self._rows), self._steps >= self.episode_steps
        return Transition(observation, total, cabinets, towers, is_over, controls, readings)

    def info(self, readings: Readings) -> dict[str, Any]:
        """[E] each."""
        return {
            "fan_power": readings.fan_power.sum(1),
            "pump_power": readings.pump_power.sum(1),
            "recovered_heat": readings.recovered_heat,
            "groups_over_limit": (readings.blades > self._limit).sum((1, 2)),
        }

    def _observe(self, readings: Readings, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        self._loads, self._wet_bulb = self.workload.loads[rows], self.workload.wet_bulb[rows]
        return observe(self.layout, readings, self._loads, self._wet_bulb)
