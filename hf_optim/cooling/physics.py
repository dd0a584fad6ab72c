"""The reduced-order plant's equations and units.

They share one file because Numba's cache notices a change only in a function's own.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hf_optim.utils.imports import compiled

Array = NDArray[np.float64]

STEP_SECONDS, _SUBSTEPS = 15.0, 5
GROUPS = 3  # blade groups in a cabinet
RACKS = 3  # one cabinet stands for the three racks of its CDU
_WATER_HEAT = 4.18  # kJ/(kg·K)
_PASCALS_PER_PSI, _LOOP_RESISTANCE, _PUMP_EFFICIENCY = 6894.76, 14_667.0, 0.85
_BLADE_CAPACITY, _CABINET_LOOP_CAPACITY, _TOWER_LOOP_CAPACITY = 115.0, 630.0, 100_000.0  # kJ/K
_EXCHANGER_UA, FACILITY_FLOW, _APPROACH = 60.0, 20 * _WATER_HEAT, 2.0  # kW/K, kW/K, K
TOWER_FLOW, _TOWER_UNITS, _FULL_FAN_POWER = 525.0, 0.887, 2 * 37.285  # kW/K, transfer units at full speed, kW
_TOWER_EXPONENT = 0.6
# For conversions. The plant's own constant above is rounded, and its results depend on that.
_EXACT_PASCALS_PER_PSI = 6894.757293168


# Temperatures are in °C, powers in kW, and time in seconds.


@compiled
def _pump(psi: float) -> tuple[float, float]:
    """The cabinet loop's flow times its specific heat, in kW/K, and the pump's power."""
    pascals = psi * _PASCALS_PER_PSI
    flow = pascals / _LOOP_RESISTANCE
    return flow * _WATER_HEAT, pascals * flow / (1e6 * _PUMP_EFFICIENCY)


@compiled
def exchanger_conductance(flow: float) -> float:
    """The heat that a counterflow exchanger passes for each kelvin between its inlets."""
    smaller = min(flow, FACILITY_FLOW)
    ratio = smaller / max(flow, FACILITY_FLOW)
    if ratio > 1 - 1e-9:
        return smaller * _EXCHANGER_UA / (smaller + _EXCHANGER_UA)
    decay = math.exp(-_EXCHANGER_UA * (1 - ratio) / smaller)
    return smaller * (1 - decay) / (1 - ratio * decay)


@compiled
def tower(hot: float, wet_bulb: float, offset: float) -> tuple[float, float]:
    """The water that leaves, and the power of the slowest fans that bring it to `offset` above the wet bulb."""
    if hot <= wet_bulb + offset:
        return hot, 0.0
    units = min(math.log((hot - wet_bulb) / offset), _TOWER_UNITS)
    speed = (units / _TOWER_UNITS) ** (1 / _TOWER_EXPONENT)
    return wet_bulb + (hot - wet_bulb) * math.exp(-units), _FULL_FAN_POWER * speed**3


@compiled
def advance(
    state: tuple[Array, ...],
    controls: tuple[Array, ...],
    loads: Array,
    wet_bulb: Array,
    recovery: tuple[float, ...],
    out: tuple[Array, ...],
) -> None:
    """One step of every environment, in place, by explicit Euler. `out` starts at zero, and gets the step's means."""
    blades, supply, hot = state
    setpoint, pressure, valves, offset = controls
    cold, fan_power, pump_power, rejected, recovered = out
    effectiveness, sink_flow, sink_temperature = recovery
    cabinets, towers, seconds = supply.shape[1], offset.shape[1], STEP_SECONDS / _SUBSTEPS
    for env in range(len(hot)):
        for _ in range(_SUBSTEPS):
            recovered_now = effectiveness * min(towers * TOWER_FLOW, sink_flow) * max(hot[env] - sink_temperature, 0.0)
            inlet, mixed = hot[env] - recovered_now / (towers * TOWER_FLOW), 0.0
            for unit in range(towers):
                outlet, power = tower(inlet, wet_bulb[env], offset[env, unit])
                mixed += outlet / towers
                cold[env, unit] += outlet / _SUBSTEPS
                fan_power[env, unit] += power / _SUBSTEPS
            tower_heat, facility_heat = towers * TOWER_FLOW * (inlet - mixed), 0.0
            for unit in range(cabinets):
                flow, pump_power[env, unit] = _pump(pressure[env, unit])
                absorbed = 0.0
                for group in range(GROUPS):
                    conductance = 0.8 * flow / RACKS * (0.02 + 0.94 * valves[env, unit, group])
                    heat = conductance * (blades[env, unit, group] - supply[env, unit])
                    blades[env, unit, group] += seconds * (loads[env, unit, group] - heat) / _BLADE_CAPACITY
                    absorbed += RACKS * heat
                returned = supply[env, unit] + absorbed / flow
                max_transfer = exchanger_conductance(flow) * (returned - mixed - _APPROACH)
                transferred = max(min(flow * (returned - setpoint[env, unit]), max_transfer), 0.0)
                supply[env, unit] += seconds * (absorbed - transferred) / _CABINET_LOOP_CAPACITY
                facility_heat += transferred
            hot[env] += seconds * (facility_heat - tower_heat - recovered_now) / (towers * _TOWER_LOOP_CAPACITY)
            rejected[env] += tower_heat / _SUBSTEPS
            recovered[env] += recovered_now / _SUBSTEPS


# Units, spelled as in Modelica. Ours are s, kW, °C and psi.


class Unit(NamedTuple):
    """A value in this unit is ours times `factor`, plus `zero`."""

    factor: float
    zero: float = 0.0

    def to_ours(self, values: Array) -> Array:
        return (values - self.zero) / self.factor


TIME = {"s": Unit(1), "ms": Unit(1000), "min": Unit(1 / 60), "h": Unit(1 / 3600), "d": Unit(1 / 86400)}
POWER = {"W": Unit(1000), "kW": Unit(1), "MW": Unit(1e-3)}
TEMPERATURE = {"degC": Unit(1), "degF": Unit(1.8, 32), "K": Unit(1, 273.15)}
DIFFERENCE = {name: Unit(unit.factor) for name, unit in TEMPERATURE.items()}
PRESSURE = {
    "Pa": Unit(_EXACT_PASCALS_PER_PSI),
    "kPa": Unit(_EXACT_PASCALS_PER_PSI / 1e3),
    "bar": Unit(_EXACT_PASCALS_PER_PSI / 1e5),
    "psi": Unit(1),
}
SHARE = {"1": Unit(1), "%": Unit(100)}
