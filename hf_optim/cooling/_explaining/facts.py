"""What happened at a step, in plain sentences. Every number has a unit or names something, as the guard requires."""

import copy
from typing import NamedTuple

import numpy as np

from hf_optim.cooling._day import Day
from hf_optim.cooling._layout import LOADS, PRESSURE_RANGE, TOWER_FEATURES
from hf_optim.cooling._physics import STEP_SECONDS, Array
from hf_optim.cooling._trees import TreePolicy

_RECENT_STEPS = round(3600 / STEP_SECONDS)
_NOTABLE_MISS = 1.0  # K by which water is warmer than its setpoint


class Place(NamedTuple):
    step: int
    cabinet: int
    group: int  # the cabinet's hottest
    tower: int  # the busiest


def locate(day: Day, step: int, cabinet: int | None) -> Place:
    """By default, the cabinet with the hottest group."""
    blades = day.readings.blades[step]
    cabinet = int(blades.max(-1).argmax()) if cabinet is None else int(cabinet)
    return Place(int(step), cabinet, int(blades[cabinet].argmax()), int(day.readings.fan_power[step].argmax()))


def control_facts(day: Day, place: Place) -> list[str]:
    step, cabinet, group, tower = place
    supply, pressure, valves, offset = day.controls
    load = day.layout.split_observation(day.observations[step])[0][cabinet, LOADS][group]
    return [
        f"The controller {_moved(supply[: step + 1, cabinet], 'the supply setpoint')} °C.",
        f"It {_moved(pressure[: step + 1, cabinet], 'the pump pressure')} psi.",
        f"It {_moved(100 * valves[: step + 1, cabinet, group], f'the valve of group {group}')} %, "
        f"for a load of {load:.1f} kW.",
        f"It {_moved(offset[: step + 1, tower], f'the setpoint of tower {tower}')} K above the wet bulb.",
    ]


def sensor_facts(day: Day, place: Place) -> list[str]:
    step, cabinet, group, tower = place
    readings = day.readings
    return [
        f"Group {group} is the hottest in cabinet {cabinet}, at {readings.blades[step, cabinet, group]:.1f} °C.",
        f"The supply water is at {readings.supply[step, cabinet]:.1f} °C.",
        f"The tower returns water at {readings.cold_water[step, tower]:.1f} °C, "
        f"and the wet bulb is {_wet_bulb(day, place):.1f} °C.",
    ]


def maintenance_facts(day: Day, place: Place) -> list[str]:
    step, cabinet, _, tower = place
    controls, readings = day.controls, day.readings
    recent = readings.blades[max(step + 1 - _RECENT_STEPS, 0) : step + 1, cabinet].max(-1)
    over = int((recent > day.temperature_limit).sum())
    how_long = f"was over the limit for {_minutes(over)}" if over else "was never over the limit"
    findings = []
    if (miss := readings.supply[step, cabinet] - controls.supply[step, cabinet]) > _NOTABLE_MISS:
        findings.append(f"The supply water is {miss:.1f} K warmer than its setpoint.")
    tower_setpoint = _wet_bulb(day, place) + controls.tower_offset[step, tower]
    if (miss := readings.cold_water[step, tower] - tower_setpoint) > _NOTABLE_MISS:
        findings.append(f"The tower's water is {miss:.1f} K warmer than its setpoint.")
    if round(controls.pressure[step, cabinet], 1) >= PRESSURE_RANGE[1]:
        findings.append("The pump is at its highest pressure, with nothing in reserve.")
    return [
        f"In the last {_minutes(len(recent))} the cabinet peaked at {recent.max():.1f} °C and {how_long}.",
        *(findings or ["The water is as cold as its setpoints ask, or nearly, and the pump has pressure in reserve."]),
    ]


def display_facts(day: Day, place: Place) -> list[str]:
    step, cabinet, group, _ = place
    readings, limit = day.readings, day.temperature_limit
    excess = readings.blades[step, cabinet, group] - limit
    gap = f"{abs(excess):.1f} K" if abs(excess) >= 0.05 else "just"
    return [
        f"Cabinet {cabinet} is {gap} {'over' if excess > 0 else 'under'} the limit of {limit:g} °C.",
        f"The site's fans draw {readings.fan_power[step].sum():.1f} kW "
        f"and its pumps {readings.pump_power[step].sum():.1f} kW.",
    ]


def tree_path(day: Day, place: Place, tree: TreePolicy) -> list[str]:
    """For the setpoints that `control_facts` names."""
    tree = copy.copy(tree)
    tree.reset(day.layout)
    observation = day.observations[place.step]
    decisions = tree.decision_path(observation, cabinet=place.cabinet, tower=place.tower)
    names = "supply", "pressure", f"valve_{place.group}", "tower_offset"
    path = [f"The tree gives {decisions[name]}." for name in names]
    if not np.array_equal(tree.act(observation), day.actions[place.step]):
        path.append("The tree was not in control: its reasons may not be the controller's.")
    return path


def _moved(history: Array, name: str) -> str:
    now = round(history[-1], 1)
    if len(history) == 1:
        return f"set {name} to {now:.1f}"
    before = round(history[-2], 1)
    if now == before:
        return f"held {name} at {now:.1f}"
    return f"{'raised' if now > before else 'lowered'} {name} to {now:.1f}"


def _wet_bulb(day: Day, place: Place) -> float:
    towers = day.layout.split_observation(day.observations[place.step])[1]
    return float(towers[place.tower, TOWER_FEATURES.index("wet_bulb")])


def _minutes(steps: int) -> str:
    minutes = steps * STEP_SECONDS / 60
    return f"{minutes:g} {'minute' if minutes == 1 else 'minutes'}"
