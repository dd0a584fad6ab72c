"""Loads and weather."""

import math
from dataclasses import dataclass

import numpy as np

from hf_optim.cooling.physics import GROUPS, RACKS, STEP_SECONDS, Array
from hf_optim.utils.options import COUNT, WHOLE

_STEPS_A_DAY = round(24 * 3600 / STEP_SECONDS)
# The published benchmark makes a cabinet's groups differ by delaying one recording.
_GROUP_DELAYS = (0, 1800, 3600)
HIGHEST_LOAD, WET_BULBS = 1000.0, (-40.0, 45.0)


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """A row for every 15 seconds.

    Args:
        loads: [steps, cabinets, 3], the kW of each blade group of one rack.
        wet_bulb: [steps], in °C.
    """

    loads: Array
    wet_bulb: Array

    def __post_init__(self) -> None:
        for name, bounds, unit in (("loads", (0.0, HIGHEST_LOAD), "kW"), ("wet_bulb", WET_BULBS, "°C")):
            values = np.array(getattr(self, name), dtype=np.float64)
            outside = np.argwhere(~((values >= bounds[0]) & (values <= bounds[1])))
            if len(outside):
                where = outside[0].tolist()
                raise ValueError(
                    f"`{name}` is {values[tuple(where)]:g} at {where}, but must lie from {bounds[0]:g} to "
                    f"{bounds[1]:g} {unit}. Check its unit."
                )
            object.__setattr__(self, name, values)
        shape = self.loads.shape
        if len(shape) != 3 or shape[2] != GROUPS or 0 in shape or self.wet_bulb.shape != shape[:1]:
            raise ValueError(
                f"`loads` must have the shape (steps, cabinets, 3) and `wet_bulb` (steps,), got {shape} and "
                f"{self.wet_bulb.shape}."
            )

    def __len__(self) -> int:
        return len(self.loads)

    def __repr__(self) -> str:
        return f"<Workload of {len(self)} steps for {self.cabinets} cabinets>"

    @property
    def cabinets(self) -> int:
        """How many it has loads for."""
        return self.loads.shape[1]


def from_cdu_loads(cdu_loads: Array, wet_bulb: Array) -> Workload:
    """From the kW of whole CDUs, [steps, cabinets]. Each of nine groups takes a ninth, with the published delays."""
    groups = [np.roll(cdu_loads, delay, axis=0) for delay in _GROUP_DELAYS]
    return Workload(np.stack(groups, axis=-1) / (RACKS * GROUPS), wet_bulb)


def generate_workload(cabinets: int = 5, *, days: int = 1, seed: int = 0) -> Workload:
    """Jobs that come and go between idle and about 145 kW a group, and a wet bulb of about 0 to 16 °C.

    As in a supercomputer, large jobs move the same group of every cabinet almost in step.

    Args:
        cabinets: How many to make loads for.
        days: The length. A day has 5,760 steps.
        seed: Random seed for the jobs and the weather.
    """
    COUNT.check("cabinets", cabinets)
    COUNT.check("days", days)
    WHOLE.check("seed", seed)
    rng, steps = np.random.default_rng(seed), days * _STEPS_A_DAY
    common = np.stack([_jobs(rng, steps) for _ in range(GROUPS)], axis=-1)[:, None]
    own = np.stack([_jobs(rng, steps) for _ in range(cabinets * GROUPS)], axis=-1).reshape(steps, cabinets, GROUPS)
    use = np.clip(0.9 * common + 0.1 * own + rng.normal(0, 0.01, own.shape), 0, 1)
    time = np.arange(steps) / _STEPS_A_DAY
    weather = np.interp(time, np.arange(2 * days + 1) / 2, rng.uniform(3, 13, 2 * days + 1))
    return Workload(20 + 125 * use, weather - 3 * np.cos(2 * math.pi * (time - 0.2)))


def _jobs(rng: np.random.Generator, steps: int) -> Array:
    """Utilisation from 0 to 1: levels that last about ten minutes, from seconds to hours."""
    lengths = np.ceil(rng.lognormal(3.0, 1.3, steps)).astype(int)
    count = int(np.searchsorted(lengths.cumsum(), steps)) + 1
    return np.repeat(rng.beta(2.0, 2.0, count), lengths[:count])[:steps]
