"""What the trees ask about, and what they set. The names are part of the stored format."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hf_optim.cooling._layout import (
    BLADES,
    CABINET_FEATURES,
    LOADS,
    OFFSET_RANGE,
    PRESSURE_RANGE,
    SUPPLY_RANGE,
    TOWER_FEATURES,
    Layout,
    shares,
)
from hf_optim.cooling._physics import Array
from hf_optim.cooling._plant import Controls


class Quantity(NamedTuple):
    wording: str
    unit: str

    def amount(self, value: float) -> str:
        return f"{value + 0.0:g} {self.unit}"


QUANTITIES = {
    "group_share": Quantity("the group's share of the cabinet's load", "%"),
    "group_load": Quantity("the group's load", "kW"),
    "group_temperature": Quantity("the group's temperature", "°C"),
    "group_excess": Quantity("the group's temperature less the cabinet's mean", "K"),
    "cabinet_hottest": Quantity("the cabinet's hottest group", "°C"),
    "cabinet_temperature": Quantity("the cabinet's mean temperature", "°C"),
    "cabinet_highest_load": Quantity("the cabinet's highest load", "kW"),
    "cabinet_load": Quantity("the cabinet's total load", "kW"),
    "cabinet_supply": Quantity("the cabinet's supply water", "°C"),
    "cold_water": Quantity("the cold water", "°C"),
    "hot_water": Quantity("the hot water", "°C"),
    "wet_bulb": Quantity("the wet bulb", "°C"),
    "site_hottest": Quantity("the site's hottest group", "°C"),
    "site_highest_load": Quantity("the site's highest load", "kW"),
    "site_mean_load": Quantity("the site's mean load", "kW"),
}
_GROUP, _CABINET, _SITE = (
    tuple(name for name in QUANTITIES if name.startswith(start)) for start in ("group", "cabinet", "site")
)
_OF_CABINETS = (*_CABINET, "cold_water", "wet_bulb", "site_mean_load")


class Setpoint(NamedTuple):
    quantity: Quantity
    bounds: tuple[float, float]
    features: tuple[str, ...]
    colder: int  # the direction that cools the blades


# By the fields of `Controls`. One tree sets each for every cabinet, group or tower.
SETPOINTS = {
    "supply": Setpoint(Quantity("supply setpoint", "°C"), SUPPLY_RANGE, _OF_CABINETS, -1),
    "pressure": Setpoint(Quantity("pump pressure", "psi"), PRESSURE_RANGE, _OF_CABINETS, 1),
    "valves": Setpoint(Quantity("valve opening", "%"), (0.0, 100.0), _GROUP + _CABINET, 0),
    "tower_offset": Setpoint(
        Quantity("tower setpoint above the wet bulb", "K"),
        OFFSET_RANGE,
        (*_SITE, "wet_bulb", "hot_water"),  # not its fans or outlet: a tree would follow its own last choice
        -1,
    ),
}


def features(layout: Layout, observation: ArrayLike) -> dict[str, Array]:
    """For each setpoint, [*its shape in `Controls`, its features]. In tenths, so that a printed rule is exact."""
    observation = np.asarray(observation, dtype=np.float64)
    cabinets, towers = layout.split_observation(observation)
    if not np.isfinite(observation).all():
        where = np.argwhere(~np.isfinite(observation))[0].tolist()
        raise ValueError(f"The observation is not finite at {where}. Check the plant's readings.")
    blades, loads = cabinets[..., BLADES], cabinets[..., LOADS]
    of_towers = {name: towers[..., column] for column, name in enumerate(TOWER_FEATURES)}
    of_towers.update(zip(_SITE, map(of_towers.get, ("hottest_blade", "highest_load", "mean_load")), strict=True))
    mean = blades.sum(-1) / blades.shape[-1]
    own = blades.max(-1), mean, loads.max(-1), loads.sum(-1), cabinets[..., CABINET_FEATURES.index("supply")]
    of_cabinets = dict(zip(_CABINET, own, strict=True))
    of_groups = dict(zip(_GROUP, (100 * shares(loads), loads, blades, blades - mean[..., None]), strict=True))
    of_groups |= {name: values[..., None] for name, values in of_cabinets.items()}
    of_cabinets |= {name: of_towers[name][..., :1] for name in ("wet_bulb", "site_mean_load")}
    of_cabinets["cold_water"] = cabinets[..., CABINET_FEATURES.index("cold_water")]
    tables = {"supply": _table(of_cabinets, "supply"), "valves": _table(of_groups, "valves")}
    return {**tables, "pressure": tables["supply"], "tower_offset": _table(of_towers, "tower_offset")}


def targets(controls: Controls) -> dict[str, Array]:
    """In the setpoints' units."""
    return controls._replace(valves=100 * controls.valves)._asdict()


def _table(columns: dict[str, Array], setpoint: str) -> Array:
    names = SETPOINTS[setpoint].features
    table = np.empty((*columns[names[0]].shape, len(names)))
    for column, name in enumerate(names):
        table[..., column] = columns[name]
    return table.round(1, out=table)
