"""A picture of several controllers' days."""

from collections.abc import Callable, Mapping

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from hf_optim.cooling.physics import STEP_SECONDS, Array
from hf_optim.cooling.simulation import Day
from hf_optim.utils.logging import STYLE

_MOST_POINTS = 300
_HOTTEST = "Hottest blade group, °C"
_PANELS: dict[str, Callable[[Day], Array]] = {
    _HOTTEST: lambda day: day.readings.blades.max((1, 2)),
    "Fans and pumps, kW": lambda day: day.readings.fan_power.sum(1) + day.readings.pump_power.sum(1),
    "Mean supply setpoint, °C": lambda day: day.controls.supply.mean(1),
    "Mean pump pressure, psi": lambda day: day.controls.pressure.mean(1),
    "Tower setpoint above the wet bulb, K": lambda day: day.controls.tower_offset.mean(1),
    "Mean load of a blade group, kW": lambda day: day.workload.loads.mean((1, 2)),
}


def plot_days(days: Mapping[str, Day]) -> Figure:
    """A figure of the hottest blade group, and the mean power, setpoints and load, with a line for each of `days`."""
    if not isinstance(days, Mapping) or not days:
        raise ValueError("There is nothing to draw. Give a mapping from names to results of `simulate`.")
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, 7.5), layout="constrained")
        grid = figure.subplots(3, 2, sharex=True)
        for axes, (title, series) in zip(grid.flat, _PANELS.items(), strict=True):
            lines = [axes.plot(*_thinned(series(day), title == _HOTTEST), linewidth=1)[0] for day in days.values()]
            axes.set_title(title, fontsize="medium")
            axes.grid(alpha=0.25)
        for limit in {day.temperature_limit for day in days.values()}:
            grid[0, 0].axhline(limit, color="black", linestyle="--", linewidth=1)
        for axes in grid[-1]:
            axes.set_xlabel("hours")
        labels = [f" {name}: {day.power:.1f} kW, {day.share_over_limit:.2%} too hot" for name, day in days.items()]
        figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _thinned(values: Array, keeps_peaks: bool) -> tuple[list[float], list[float]]:
    parts = np.array_split(np.arange(len(values)), min(len(values), _MOST_POINTS))
    hours = [part.mean() * STEP_SECONDS / 3600 for part in parts]
    return hours, [values[part].max() if keeps_peaks else values[part].mean() for part in parts]
