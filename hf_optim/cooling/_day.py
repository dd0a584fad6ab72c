"""Running a controller through a workload."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import trange

from hf_optim.cooling._layout import Layout
from hf_optim.cooling._plant import Controls, Plant, Readings
from hf_optim.cooling._simulation import TEMPERATURE_LIMIT, Simulation
from hf_optim.cooling._workload import Workload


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
