"""What a plant is, and the built-in one."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from hf_optim.cooling import physics
from hf_optim.cooling.physics import GROUPS, Array
from hf_optim.utils.options import COUNT, NUMBER, POSITIVE, SHARE, optional

_CABINETS_PER_TOWER = 5
_START = (30.0, 28.0, 20.0)  # blades, supply, hot water


class Controls(NamedTuple):
    """Setpoints in physical units. E counts environments, C cabinets and T towers.

    Attributes:
        supply: [E, C], in °C.
        pressure: [E, C], in psi. It sets the flow.
        valves: [E, C, 3], shares that add up to 1.
        tower_offset: [E, T], in K above the wet bulb.
    """

    supply: Array
    pressure: Array
    valves: Array
    tower_offset: Array


class Readings(NamedTuple):
    """What a step led to, in °C and kW. E counts environments, C cabinets and T towers.

    Attributes:
        blades: [E, C, 3], the blade groups' temperatures at the end of the step.
        supply: [E, C], the water that reaches them, at the end.
        hot_water: [E], the facility loop before the towers, at the end.
        cold_water: [E, T], the water that leaves the towers. This and the rest are means over the step.
        fan_power: [E, T].
        pump_power: [E, C].
        rejected_heat: [E], by the towers.
        recovered_heat: [E], by a `HeatRecovery`.
    """

    blades: Array
    supply: Array
    hot_water: Array
    cold_water: Array
    fan_power: Array
    pump_power: Array
    rejected_heat: Array
    recovered_heat: Array


@runtime_checkable
class Plant(Protocol):
    """A batch of identical sites. What it returns is the caller's to keep.

    Attributes:
        cabinets: How many a site has.
        towers: Likewise.
    """

    cabinets: int
    towers: int

    def reset(self, count: int) -> Readings:
        """Start `count` sites afresh, and return their first readings."""

    def step(self, controls: Controls, loads: Array, wet_bulb: Array) -> Readings:
        """Run for 15 seconds under `controls`, `loads` [E, C, 3] in kW and `wet_bulb` [E] in °C."""

    def close(self) -> None:
        """Release whatever it holds."""


def step_inputs(plant: Plant, count: int, controls: Controls, loads: Array, wet_bulb: Array) -> dict[str, Array]:
    """The arguments of `Plant.step` by name, as contiguous float64 arrays whose shapes are checked."""
    given = {**controls._asdict(), "loads": loads, "wet_bulb": wet_bulb}
    arrays = {name: np.ascontiguousarray(values, dtype=np.float64) for name, values in given.items()}
    cabinets, groups = (count, plant.cabinets), (count, plant.cabinets, GROUPS)
    shapes = cabinets, cabinets, groups, (count, plant.towers), groups, (count,)
    for (name, array), shape in zip(arrays.items(), shapes, strict=True):
        if array.shape != shape:
            raise ValueError(f"`{name}` must have the shape {shape}, got {array.shape}.")
    return arrays


@dataclass(frozen=True, kw_only=True)
class HeatRecovery:
    """An exchanger ahead of the towers. The defaults describe the source side of a heat pump.

    Args:
        effectiveness: Its share of the most heat that could pass.
        sink_flow: The other side's flow times its specific heat, in kW/K.
        sink_temperature: The other side's inlet, in °C.
    """

    effectiveness: float = 0.7
    sink_flow: float = 100.0
    sink_temperature: float = 15.0

    def __post_init__(self) -> None:
        SHARE.check("effectiveness", self.effectiveness)
        POSITIVE.check("sink_flow", self.sink_flow)
        NUMBER.check("sink_temperature", self.sink_temperature)


class ReducedOrderPlant:
    """Blade groups, cabinet loops, CDUs, one facility loop and its towers. It conserves energy, and is not calibrated.

    Steps are explicit Euler over 3 s. Constants marked † are our choices, and the others follow published figures for
    Frontier.

    - Pump: the flow is m = Δp / 14,667 kg/s for Δp in Pa, at Δp · m / 850 W. C = 4.18 · m kW/K.
    - Blade group: 115 kJ/K · dT/dt = P − q, where q = 0.8† · (C/3) · (0.02† + 0.94 · valve) · (T − T_supply).
    - Cabinet loop: 630 kJ/K · dT_supply/dt = 3 Σq − Q.
    - CDU: Q meets the setpoint, up to what a counterflow exchanger passes with UA = 60† kW/K, 20† kg/s of facility
      water and an approach of 2† K.
    - Heat recovery: 0.7† · 100† kW/K · (T_hot − 15† °C) leaves ahead of the towers, if that is positive.
    - Tower: the fan speed y removes the share 1 − exp(−0.887 · y^0.6†) of the distance to the wet bulb, for 74.6 · y³
      kW. It runs at the lowest speed that meets its setpoint.
    - Facility loop: for each tower, 100† MJ/K and a flow of 525 kW/K.

    Args:
        cabinets: Each has three blade groups and its own CDU, and stands for that CDU's three racks.
        towers: By default one for every five cabinets.
        heat_recovery: None for none.
    """

    def __init__(
        self, cabinets: int = 5, towers: int | None = None, *, heat_recovery: HeatRecovery | None = None
    ) -> None:
        COUNT.check("cabinets", cabinets)
        optional(COUNT).check("towers", towers)
        if not isinstance(heat_recovery, HeatRecovery | None):
            raise TypeError(f"`heat_recovery` must be `HeatRecovery()` or None, got {heat_recovery!r}.")
        self.cabinets, self.towers = cabinets, towers or math.ceil(cabinets / _CABINETS_PER_TOWER)
        if cabinets * physics.FACILITY_FLOW > 50 * self.towers * physics.TOWER_FLOW:  # Euler's step would be unstable
            raise ValueError(f"{self.towers} towers cannot serve {cabinets} cabinets. Raise `towers`.")
        self.heat_recovery = heat_recovery
        self._recovery = tuple(map(float, vars(heat_recovery or HeatRecovery(effectiveness=0.0)).values()))
        self.reset(1)

    def reset(self, count: int) -> Readings:
        """Start `count` sites afresh, and return their first readings."""
        COUNT.check("count", count)
        shapes = (count, self.cabinets, GROUPS), (count, self.cabinets), (count,)
        self._state = tuple(np.full(shape, value) for shape, value in zip(shapes, _START, strict=True))
        readings = self._readings(self._zeros())
        readings.cold_water[:] = readings.hot_water[:, None]
        return readings

    def step(self, controls: Controls, loads: Array, wet_bulb: Array) -> Readings:
        """Run for 15 seconds under `controls`, `loads` [E, C, 3] in kW and `wet_bulb` [E] in °C."""
        # The compiled loop checks no bounds.
        *setpoints, loads, wet_bulb = step_inputs(self, len(self._state[0]), controls, loads, wet_bulb).values()
        out = self._zeros()
        physics.advance(self._state, tuple(setpoints), loads, wet_bulb, self._recovery, out)
        return self._readings(out)

    def close(self) -> None:
        """It holds nothing that needs releasing."""

    def _zeros(self) -> tuple[Array, ...]:
        count = len(self._state[2])
        shapes = (count, self.towers), (count, self.towers), (count, self.cabinets), (count,), (count,)
        return tuple(np.zeros(shape) for shape in shapes)

    def _readings(self, out: tuple[Array, ...]) -> Readings:
        return Readings(*(array.copy() for array in self._state), *out)
