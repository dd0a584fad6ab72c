"""Sites under a workload: observations, rewards, and a controller's run through a day."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tqdm.auto import trange

from hf_optim.cooling.layout import Layout, observe, scaled
from hf_optim.cooling.physics import STEP_SECONDS, Array
from hf_optim.cooling.plant import Controls, Plant, Readings, ReducedOrderPlant
from hf_optim.cooling.workload import Workload, generate_workload
from hf_optim.utils.logging import STYLE
from hf_optim.utils.options import COUNT, NOT_NEGATIVE, NUMBER, one_of, optional

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEMPERATURES, _LOADS, _CELL_POWERS = (0.0, 100.0), (0.0, 340.0), (0.0, 82.027)
_CELLS = 2
TEMPERATURE_LIMIT, PENALTY = 50.0, 5.0  # °C, and kW for each kelvin over it
_GENERATED_DAYS = 14
_MAX_PLOTTED_POINTS = 300
# By a plant's id, the simulation that last reset it.
_PLANT_OWNERS: "WeakValueDictionary[int, Simulation]" = WeakValueDictionary()


# Each reward gives one number for each cabinet, [E, C], and one for each tower, [E, T].


def published_rewards(readings: Readings, controls: Controls, loads: Array) -> tuple[Array, Array]:
    """A cabinet earns for valves that match its loads and, three times, for cool blades; a tower for slow fans."""
    coolness = 1 - scaled(readings.blades, _TEMPERATURES).mean(-1)
    alignment = 6 - np.abs(2 * controls.valves - 1 - scaled(loads, _LOADS)).sum(-1)
    return alignment + 3 * coolness, 1 - scaled(readings.fan_power / _CELLS, _CELL_POWERS)


def energy_rewards(readings: Readings, limit: float, penalty: float) -> tuple[Array, Array]:
    """Minus the kW of a unit's pump or fans. A cabinet also loses `penalty` for each kelvin of a group over `limit`."""
    excess = np.maximum(readings.blades - limit, 0).sum(-1)
    return -readings.pump_power - penalty * excess, -readings.fan_power


class _Transition(NamedTuple):
    observation: NDArray[np.float32]  # [E, observation_size]
    reward: Array  # [E], the site's: the sum of its units' own
    cabinet_rewards: Array  # [E, C]
    tower_rewards: Array  # [E, T]; under "energy", with a share of the cabinets'
    is_over: bool  # all episodes of the batch end together
    controls: Controls
    readings: Readings


def refuse_unused(reward: str, **is_changed: bool) -> None:
    """Refuse options of the energy reward that differ from their defaults under the published reward."""
    for name, changed in is_changed.items():
        if changed and reward == "published":
            raise ValueError(f"`{name}` changes nothing under `reward='published'`. Remove it, or use 'energy'.")


class Simulation:
    """A batch of sites under a workload. Every environment wraps one; see `LiquidCoolingEnv` for the arguments."""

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
        refuse_unused(reward, penalty=penalty != PENALTY)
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
        _PLANT_OWNERS[id(self.plant)] = self
        return self._observe(self.plant.reset(self.count), self._rows)

    def step(self, action: ArrayLike) -> _Transition:
        """`action` is [E, action_size]. A workload starts over where it ends."""
        if self._rows is None:
            raise RuntimeError("Call `reset` before `step`.")
        if _PLANT_OWNERS.get(id(self.plant), self) is not self:
            raise RuntimeError("Another environment has reset this one's `plant`. Give each a plant of its own.")
        controls, loads = self.layout.decode(action), self._loads
        readings = self.plant.step(controls, loads, self._wet_bulb)
        self._rows, self._steps = (self._rows + 1) % len(self.workload), self._steps + 1
        if self._reward == "published":
            cabinets, towers = published_rewards(readings, controls, loads)
        else:
            cabinets, towers = energy_rewards(readings, self._limit, self._penalty)
        total = cabinets.sum(1) + towers.sum(1)
        if self._reward == "energy":  # a tower that paid only for its own fans would switch them off
            towers = towers + cabinets.sum(-1, keepdims=True) / towers.shape[-1]
        observation, is_over = self._observe(readings, self._rows), self._steps >= self.episode_steps
        return _Transition(observation, total, cabinets, towers, is_over, controls, readings)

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


# Running a controller through a workload.


@runtime_checkable
class Controller(Protocol):
    """Anything that turns observations into actions."""

    def reset(self, layout: Layout) -> None:
        """Forget the past, and refuse a site whose `layout` it does not fit."""

    def act(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        """The action, [..., action_size], for an `observation`, [..., observation_size], without exploration."""


def check_controller(controller: object) -> None:
    if not isinstance(controller, Controller):
        raise TypeError(f"`controller` must have the methods `reset(layout)` and `act`; got {controller!r:.80}.")


@dataclass(frozen=True, eq=False)
class Day:
    """A run in closed loop. The first axis of every array counts the steps.

    Attributes:
        fan_power: The mean of all the site's fans together, in kW.
        pump_power: Likewise of its pumps.
        share_over_limit: Of all blade groups' steps.
        peak_temperature: Of any blade group, in °C.
        temperature_limit: As given to `simulate`.
        layout: The site's size.
        workload: The loads and the weather.
        observations: What the controller saw before each step.
        actions: What it chose.
        controls: The same in physical units.
        readings: What followed.
    """

    fan_power: float
    pump_power: float
    share_over_limit: float
    peak_temperature: float
    temperature_limit: float
    layout: Layout
    workload: Workload = field(repr=False)
    observations: NDArray[np.float32] = field(repr=False)
    actions: NDArray[np.float32] = field(repr=False)
    controls: Controls = field(repr=False)
    readings: Readings = field(repr=False)

    @property
    def power(self) -> float:
        """The mean kW of the fans and the pumps."""
        return self.fan_power + self.pump_power


def simulate(
    controller: Controller,
    workload: Workload | None = None,
    *,
    plant: Plant | None = None,
    temperature_limit: float = TEMPERATURE_LIMIT,
    progress: bool = True,
) -> Day:
    """Run a controller in closed loop from the first row of a workload to its last.

    Args:
        controller: A rule, a policy, or anything else with `reset(layout)` and `act(observation)`.
        workload: By default a generated day.
        plant: By default a `ReducedOrderPlant` of the workload's size. It is reset, and left open.
        temperature_limit: In °C, for `share_over_limit`.
        progress: Whether a long run shows a bar.
    """
    check_controller(controller)
    site = Simulation(plant=plant, workload=workload, temperature_limit=temperature_limit, episode_steps=None)
    controller.reset(site.layout)
    observations, actions, transitions = [site.reset(np.random.default_rng(0))], [], []
    for _ in trange(site.episode_steps, desc="Simulating", delay=2, mininterval=1, leave=False, disable=not progress):
        actions.append(np.array(controller.act(observations[-1]), dtype=np.float32))
        transitions.append(site.step(actions[-1]))
        observations.append(transitions[-1].observation)
    controls = Controls(*map(np.concatenate, zip(*(step.controls for step in transitions), strict=True)))
    readings = Readings(*map(np.concatenate, zip(*(step.readings for step in transitions), strict=True)))
    return Day(
        fan_power=float(readings.fan_power.sum(1).mean()),
        pump_power=float(readings.pump_power.sum(1).mean()),
        share_over_limit=float((readings.blades > temperature_limit).mean()),
        peak_temperature=float(readings.blades.max()),
        temperature_limit=temperature_limit,
        layout=site.layout,
        workload=site.workload,
        observations=np.concatenate(observations[:-1]),
        actions=np.concatenate(actions),
        controls=controls,
        readings=readings,
    )


def plot_days(days: Mapping[str, Day]) -> "Figure":
    """A figure of the hottest blade group, and the mean power, setpoints and load, with a line for each of `days`."""
    import matplotlib  # which an environment should not wait for
    from matplotlib.figure import Figure

    if not isinstance(days, Mapping) or not days:
        raise ValueError("There is nothing to draw. Give a mapping from names to results of `simulate`.")
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, 7.5), layout="constrained")
        grid = figure.subplots(3, 2, sharex=True)
        for day in days.values():
            for axes, (title, values) in zip(grid.flat, _panels(day).items(), strict=True):
                axes.plot(*_downsampled(values, keep_peaks=axes is grid[0, 0]), linewidth=1)
                axes.set_title(title, fontsize="medium")
                axes.grid(alpha=0.25)
        for limit in {day.temperature_limit for day in days.values()}:
            grid[0, 0].axhline(limit, color="black", linestyle="--", linewidth=1)
        for axes in grid[-1]:
            axes.set_xlabel("hours")
        labels = [f" {name}: {day.power:.1f} kW, {day.share_over_limit:.2%} too hot" for name, day in days.items()]
        figure.legend(list(grid[-1, -1].lines), labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _panels(day: Day) -> dict[str, Array]:
    return {
        "Hottest blade group, °C": day.readings.blades.max((1, 2)),
        "Fans and pumps, kW": day.readings.fan_power.sum(1) + day.readings.pump_power.sum(1),
        "Mean supply setpoint, °C": day.controls.supply.mean(1),
        "Mean pump pressure, psi": day.controls.pressure.mean(1),
        "Tower setpoint above the wet bulb, K": day.controls.tower_offset.mean(1),
        "Mean load of a blade group, kW": day.workload.loads.mean((1, 2)),
    }


def _downsampled(values: Array, keep_peaks: bool) -> tuple[list[float], list[float]]:
    parts = np.array_split(np.arange(len(values)), min(len(values), _MAX_PLOTTED_POINTS))
    hours = [part.mean() * STEP_SECONDS / 3600 for part in parts]
    return hours, [values[part].max() if keep_peaks else values[part].mean() for part in parts]
