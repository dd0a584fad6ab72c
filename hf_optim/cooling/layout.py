"""Where each unit's numbers stand in an observation and in an action."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hf_optim.cooling.physics import GROUPS, Array
from hf_optim.cooling.plant import Controls, Readings
from hf_optim.utils.options import COUNT

# In °C and kW.
CABINET_FEATURES = (
    *(f"blade_{group}" for group in range(GROUPS)),
    *(f"load_{group}" for group in range(GROUPS)),
    *("supply", "cold_water"),
)
TOWER_FEATURES = ("fan_power", "cold_water", "hot_water", "wet_bulb", "hottest_blade", "highest_load", "mean_load")
CABINET_ACTIONS = ("supply", "pressure", *(f"valve_{group}" for group in range(GROUPS)))
# What −1 and 1 stand for: °C, psi, and K above the wet bulb.
SUPPLY_RANGE, PRESSURE_RANGE, OFFSET_RANGE = (20.0, 40.0), (25.0, 38.0), (3.0, 15.0)
BLADES, LOADS = slice(0, GROUPS), slice(GROUPS, 2 * GROUPS)


def scaled(values: Any, bounds: tuple[float, float]) -> Any:
    """From the bounds to [−1, 1]."""
    return 2 * (values - bounds[0]) / (bounds[1] - bounds[0]) - 1


def _unscaled(values: Any, bounds: tuple[float, float]) -> Any:
    return bounds[0] + (values + 1) * ((bounds[1] - bounds[0]) / 2)


def shares(weights: Array) -> Array:
    """Normalise along the last axis. The shares are equal where all weights are 0."""
    weights = weights + 1e-300
    return weights / weights.sum(-1, keepdims=True)


@dataclass(frozen=True)
class Layout:
    """Where each unit's numbers stand in an observation and in an action.

    Both are flat: every cabinet's numbers, then every tower's. All methods take any leading axes.

    Observations are in °C and kW. Actions run from −1 to 1: a supply of 20 to 40 °C, 25 to 38 psi, and an offset of 3
    to 15 K. Valves open in proportion to their numbers plus 1. Numbers out of range are clipped, and one that is not
    finite raises.

    Args:
        cabinets: Each observes its 3 blade groups' temperatures, their 3 loads, its supply and the cold water. It sets
            its supply, its pressure and 3 valves.
        towers: Each observes its fan power and cold water, the hot water, the wet bulb, the hottest blade group, and
            the highest and the mean load. It sets its offset from the wet bulb.
    """

    cabinets: int = 5
    towers: int = 1

    def __post_init__(self) -> None:
        for name in ("cabinets", "towers"):
            COUNT.check(name, getattr(self, name))
            object.__setattr__(self, name, int(getattr(self, name)))  # JSON cannot store NumPy's integers

    @property
    def observation_size(self) -> int:
        """The numbers in an observation."""
        return self.cabinets * len(CABINET_FEATURES) + self.towers * len(TOWER_FEATURES)

    @property
    def action_size(self) -> int:
        """The numbers in an action."""
        return self.cabinets * len(CABINET_ACTIONS) + self.towers

    @property
    def agents(self) -> list[str]:
        """The units' names, in order."""
        return [*(f"cabinet_{n}" for n in range(self.cabinets)), *(f"tower_{n}" for n in range(self.towers))]

    def split_observation(self, observation: Any) -> tuple[Any, Any]:
        """Views [..., cabinets, 8] and [..., towers, 7] of `observation`, an array or a tensor."""
        return self._split("observation", observation, self.observation_size, len(CABINET_FEATURES))

    def split_action(self, action: Any) -> tuple[Any, Any]:
        """Views [..., cabinets, 5] and [..., towers, 1] of `action`."""
        return self._split("action", action, self.action_size, len(CABINET_ACTIONS))

    def join_action(self, cabinets: Any, towers: Any) -> NDArray[np.float32]:
        """The action that `split_action` cuts into `cabinets` and `towers`."""
        lead = cabinets.shape[:-2]
        return np.concatenate([cabinets.reshape(*lead, -1), towers.reshape(*lead, -1)], axis=-1, dtype=np.float32)

    def decode(self, action: ArrayLike) -> Controls:
        """`action`, clipped to [−1, 1], in physical units. Valves open in proportion to their numbers plus 1."""
        action = np.asarray(action, dtype=np.float64)
        if not np.isfinite(action).all():
            where = np.argwhere(~np.isfinite(action))[0].tolist()
            raise ValueError(f"The action is not finite at {where}. Has the controller diverged?")
        cabinets, towers = self.split_action(np.minimum(np.maximum(action, -1), 1))
        setpoints = _unscaled(cabinets[..., 0], SUPPLY_RANGE), _unscaled(cabinets[..., 1], PRESSURE_RANGE)
        return Controls(*setpoints, shares(cabinets[..., 2:] + 1), _unscaled(towers[..., 0], OFFSET_RANGE))

    def encode(self, controls: Controls) -> NDArray[np.float32]:
        """The action that `decode` turns into `controls`."""
        setpoints = np.stack([scaled(controls.supply, SUPPLY_RANGE), scaled(controls.pressure, PRESSURE_RANGE)], -1)
        cabinets = np.concatenate([setpoints, 2 * controls.valves - 1], -1)
        return self.join_action(cabinets, scaled(controls.tower_offset, OFFSET_RANGE))

    def _split(self, name: str, flat: Any, size: int, per_cabinet: int) -> tuple[Any, Any]:
        if flat.ndim == 0 or flat.shape[-1] != size:
            raise ValueError(
                f"An {name} of {self.cabinets} cabinets and {self.towers} towers has {size} numbers, but this one has "
                f"the shape {tuple(flat.shape)}. Use the same sizes for the plant and the controller."
            )
        lead, cut = flat.shape[:-1], self.cabinets * per_cabinet
        return flat[..., :cut].reshape(*lead, self.cabinets, -1), flat[..., cut:].reshape(*lead, self.towers, -1)


def observe(layout: Layout, readings: Readings, loads: Array, wet_bulb: Array) -> NDArray[np.float32]:
    """[E, observation_size]. The loads and the wet bulb are those of the coming step."""
    observation = np.empty((len(loads), layout.observation_size), dtype=np.float32)
    cabinets, towers = layout.split_observation(observation)
    cabinets[..., BLADES], cabinets[..., LOADS], cabinets[..., -2] = readings.blades, loads, readings.supply
    cabinets[..., -1] = readings.cold_water.sum(1, keepdims=True) / layout.towers
    towers[..., 0], towers[..., 1] = readings.fan_power, readings.cold_water
    highest = readings.blades.max((1, 2)), loads.max((1, 2))
    shared = readings.hot_water, wet_bulb, *highest, loads.sum((1, 2)) / (GROUPS * layout.cabinets)
    towers[..., 2:] = np.array(shared).T[:, None]
    return observation
