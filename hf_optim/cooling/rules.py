"""Controllers that follow rules."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hf_optim.cooling.layout import BLADES, LOADS, OFFSET_RANGE, PRESSURE_RANGE, SUPPLY_RANGE, Layout, shares
from hf_optim.cooling.physics import STEP_SECONDS, Array
from hf_optim.cooling.plant import Controls
from hf_optim.utils.options import NOT_NEGATIVE, NUMBER, POSITIVE, WHOLE, Rule, one_of


def _trim_and_respond(setpoint: Array, requests: Array, trim: float, respond: float, most: float) -> Array:
    """Up by `trim`, and down by `respond` for each request, but for all of them by at most `most`."""
    return np.clip(setpoint + trim - np.minimum(respond * requests, most), *SUPPLY_RANGE)


@dataclass(kw_only=True)
class FixedSetpoints:
    """Constant setpoints.

    Args:
        supply: From 20 to 40 °C.
        pressure: From 25 to 38 psi.
        tower_offset: From 3 to 15 K above the wet bulb.
        valves: "equal", or "proportional" to the loads.
    """

    supply: float = 28.0
    pressure: float = 27.5
    tower_offset: float = 50 / 9
    valves: Literal["equal", "proportional"] = "equal"

    def __post_init__(self) -> None:
        for name, bounds in (("supply", SUPPLY_RANGE), ("pressure", PRESSURE_RANGE), ("tower_offset", OFFSET_RANGE)):
            _within(*bounds).check(name, getattr(self, name))
        one_of("equal", "proportional").check("valves", self.valves)
        self.reset(Layout())

    def reset(self, layout: Layout) -> None:
        """Run a site of this `layout` from now on."""
        self._layout = layout

    def act(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        """The action for `observation`, or for each of a batch."""
        cabinets, towers = self._layout.split_observation(np.asarray(observation, dtype=np.float64))
        valves = shares(cabinets[..., LOADS] * (self.valves == "proportional"))
        pressure, offset = np.full(cabinets.shape[:-1], self.pressure), np.full(towers.shape[:-1], self.tower_offset)
        return self._layout.encode(Controls(self._supply(cabinets[..., BLADES]), pressure, valves, offset))

    def _supply(self, blades: Array) -> Array:
        return np.full(blades.shape[:-1], self.supply)


@dataclass(kw_only=True)
class Guideline36(FixedSetpoints):
    """ASHRAE Guideline 36's trim-and-respond logic on each cabinet's supply temperature, which starts at `supply`.

    The other arguments of `FixedSetpoints` stay constant.

    The default settings are ours, since the paper's controller is not published.

    Args:
        request_above: A blade group hotter than this, in °C, asks for colder water.
        period: The seconds between changes.
        trim: The kelvins by which the setpoint rises each period.
        respond: Those by which it falls for each request.
        max_response: The most that it falls for all requests together.
        ignored_requests: How many requests count for nothing.
    """

    request_above: float = 50.0
    period: float = 120.0
    trim: float = 0.1
    respond: float = 0.3
    max_response: float = 1.0
    ignored_requests: int = 0

    def __post_init__(self) -> None:
        NUMBER.check("request_above", self.request_above)
        POSITIVE.check("period", self.period)
        WHOLE.check("ignored_requests", self.ignored_requests)
        for name in ("trim", "respond", "max_response"):
            NOT_NEGATIVE.check(name, getattr(self, name))
        super().__post_init__()

    def reset(self, layout: Layout) -> None:
        """Start again from `supply`, on a site of this `layout`."""
        super().reset(layout)
        self._setpoint, self._seconds = np.array(self.supply), 0.0

    def _supply(self, blades: Array) -> Array:
        if self._seconds >= self.period:
            requests = np.maximum((blades > self.request_above).sum(-1) - self.ignored_requests, 0)
            self._setpoint = _trim_and_respond(self._setpoint, requests, self.trim, self.respond, self.max_response)
            self._seconds %= self.period
        self._seconds += STEP_SECONDS
        return np.broadcast_to(self._setpoint, blades.shape[:-1])


def _within(low: float, high: float) -> Rule:
    return Rule(lambda value: NUMBER.holds(value) and low <= value <= high, f"a number from {low:g} to {high:g}")
