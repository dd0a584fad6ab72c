"""A plant that runs a user's Modelica model."""

import contextlib
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import fmpy
import numpy as np
from fmpy.fmi1 import FMICallException
from fmpy.fmi2 import FMU2Slave, fmi2Fatal
from fmpy.model_description import ModelDescription, ModelVariable

from hf_optim.cooling.physics import DIFFERENCE, GROUPS, POWER, PRESSURE, SHARE, STEP_SECONDS, TEMPERATURE, Array, Unit
from hf_optim.cooling.plant import Controls, Readings, step_inputs
from hf_optim.utils.options import COUNT

Names = Mapping[str, str | Sequence[str] | None]
_OPTIONAL = ("tower_offset", "tower_setpoint", "rejected_heat", "recovered_heat")
_TUNABLE = ("parameter", "tunable")
_AT_THE_END = ("blades", "supply", "hot_water")


class _Quantity(NamedTuple):
    axes: tuple[str, ...]
    units: Mapping[str, Unit]


_INPUTS = {
    "supply": _Quantity(("cabinet",), TEMPERATURE),
    "pressure": _Quantity(("cabinet",), PRESSURE),
    "valves": _Quantity(("cabinet", "group"), SHARE),
    "tower_offset": _Quantity(("tower",), DIFFERENCE),
    "tower_setpoint": _Quantity(("tower",), TEMPERATURE),
    "loads": _Quantity(("cabinet", "group"), POWER),
    "wet_bulb": _Quantity((), TEMPERATURE),
}
_READINGS = {
    "blades": _Quantity(("cabinet", "group"), TEMPERATURE),
    "supply": _Quantity(("cabinet",), TEMPERATURE),
    "hot_water": _Quantity((), TEMPERATURE),
    "cold_water": _Quantity(("tower",), TEMPERATURE),
    "fan_power": _Quantity(("tower",), POWER),
    "pump_power": _Quantity(("cabinet",), POWER),
    "rejected_heat": _Quantity((), POWER),
    "recovered_heat": _Quantity((), POWER),
}


class _Port(NamedTuple):
    """The variables behind one quantity, with each one's unit."""

    shape: tuple[int, ...]
    names: list[str]
    references: list[int]
    factors: Array
    zeros: Array

    def to_fmu(self, values: Array) -> Array:
        """[E, *shape] to [E, variables]."""
        return values.reshape(len(values), -1) * self.factors + self.zeros

    def from_fmu(self, values: Array) -> Array:
        """The reverse. Several variables for one number are added, and none gives 0."""
        parts = len(self.names) // math.prod(self.shape)
        return ((values - self.zeros) / self.factors).reshape(len(values), *self.shape, parts).sum(-1)


class _Wiring:
    """Maps our inputs and readings to an FMU's variables, and checks them against its model description."""

    def __init__(self, description: ModelDescription, cabinets: int, towers: int) -> None:
        self._variables = {variable.name: variable for variable in description.modelVariables}
        self._sizes = {"cabinet": cabinets, "group": GROUPS, "tower": towers}

    def inputs(self, names: Names, units: Mapping[str, str]) -> dict[str, _Port]:
        ports = self._ports("input", _INPUTS, names, units)
        if ("tower_offset" in names) == ("tower_setpoint" in names):
            raise ValueError(
                "`inputs` must have either 'tower_offset' (degrees above the wet bulb) or 'tower_setpoint'. Give "
                "exactly one."
            )
        seen: set[int] = set()
        for key, port in ports.items():
            for variable in map(self._variables.__getitem__, port.names):
                where = f"`inputs[{key!r}]` names {variable.name!r}"
                if variable.causality != "input" and (variable.causality, variable.variability) != _TUNABLE:
                    raise ValueError(f"{where}, which cannot be set while the FMU runs. Name one of its inputs.")
                if variable.valueReference in seen:
                    raise ValueError(f"{where}, which is set twice. Give each number its own variable.")
                seen.add(variable.valueReference)
        return {key: port for key, port in ports.items() if port.names}

    def readings(self, names: Names, units: Mapping[str, str]) -> dict[str, _Port]:
        ports = self._ports("reading", _READINGS, names, units)
        for key, port in ports.items():
            if not port.names and _READINGS[key].units is not POWER:
                raise ValueError(f"`readings[{key!r}]` is None, but controllers observe it. Name its variables.")
        return ports

    def _ports(
        self, side: str, quantities: Mapping[str, _Quantity], names: Names, units: Mapping[str, str]
    ) -> dict[str, _Port]:
        for option, given in ((f"{side}s", names), (f"{side}_units", units)):
            if not isinstance(given, Mapping):
                raise TypeError(f"`{option}` must be a dictionary with keys from {list(quantities)}, got {given!r}.")
            if unknown := [key for key in given if key not in quantities]:
                raise ValueError(f"`{option}` has the keys {unknown}. Choose from {list(quantities)}.")
        if missing := [key for key in quantities if key not in names and key not in _OPTIONAL]:
            raise ValueError(f"`{side}s` lacks {missing}. Name their variables, or give None where the FMU has none.")
        if unused := [key for key in units if names.get(key) is None]:
            raise ValueError(f"`{side}_units` has {unused}, for which `{side}s` names no variable. Remove them.")
        return {key: self._port(side, key, quantities[key], names.get(key), units.get(key)) for key in quantities}

    def _port(
        self, side: str, key: str, quantity: _Quantity, given: str | Sequence[str] | None, unit: str | None
    ) -> _Port:
        where, shape = f"`{side}s[{key!r}]`", tuple(self._sizes[axis] for axis in quantity.axes)
        names = [] if given is None else _expanded(where, given, quantity.axes, shape)
        size, may_add = math.prod(shape), side == "reading" and quantity.units is POWER
        if given is not None and (not names or len(names) % size or (len(names) > size and not may_add)):
            advice = "".join(f" {{{axis}}}" for axis in quantity.axes)
            raise ValueError(
                f"{where} names {len(names)} variables, but the plant needs {size}. Check `cabinets` and `towers`, "
                f"and give a list or one name{advice and ' with'}{advice}."
            )
        variables = [self._variable(where, name) for name in names]
        units = [_unit(variable, quantity.units, unit, f"{side}_units", key) for variable in variables]
        factors, zeros = np.array(units, dtype=np.float64).reshape(-1, 2).T
        return _Port(shape, names, [variable.valueReference for variable in variables], factors, zeros)

    def _variable(self, where: str, name: str) -> ModelVariable:
        if name not in self._variables:
            close = get_close_matches(name, self._variables)
            hint = f"Is it one of {close}?" if close else "`fmpy info FILE` lists its inputs and outputs."
            raise ValueError(f"{where} names {name!r}, which the FMU does not have. {hint}")
        kind = self._variables[name].type
        if kind != "Real":
            raise ValueError(f"{where} names {name!r}, whose type is {kind}. Name a variable of the type Real.")
        return self._variables[name]


def _expanded(where: str, given: str | Sequence[str], axes: tuple[str, ...], shape: tuple[int, ...]) -> list[str]:
    """The variables' names, with {cabinet}, {group} and {tower} filled in."""
    patterns = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{where} must be a name, a flat list of names or None, got {given!r:.80}.")
    if not any("{" in str(pattern) for pattern in patterns):
        return list(map(str, patterns))
    places = [dict(zip(axes, numbers, strict=True)) for numbers in product(*(range(1, size + 1) for size in shape))]
    try:
        names = [str(pattern).format(**place) for place in places for pattern in patterns]
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ValueError(f"{where} is {given!r}, but its braces may hold only {list(axes)}.") from None
    # A pattern that lacks an axis then gives too few names.
    return list(dict.fromkeys(names))


def _unit(variable: ModelVariable, known: Mapping[str, Unit], given: str | None, option: str, key: str) -> Unit:
    if given is not None and given not in known:
        raise ValueError(f"`{option}[{key!r}]` must be one of {list(known)}, got {given!r}.")
    declared = variable.unit or getattr(variable.declaredType, "unit", None)
    if declared in known and given not in (None, declared):
        raise ValueError(
            f"The FMU has {variable.name!r} in {declared}, but `{option}` says {given}. Remove that entry."
        )
    unit = given or declared or ("1" if known is SHARE else None)
    if unit is None or unit not in known:
        raise ValueError(
            f"The FMU gives {variable.name!r} {f'the unit {unit!r}' if unit else 'no unit'}. If it is the right "
            f"variable, pass {option}={{{key!r}: UNIT}} with one of {list(known)}."
        )
    return known[unit]


class FMUPlant:
    """Runs an FMI 2.0 co-simulation FMU through FMPy, with an instance for each environment.

    An FMU is native code that runs with your rights: use only one that you trust. The names and units are checked
    here against its model description, and its code is first loaded by `reset`. `close`, or the end of a `with` block,
    frees the instances and their files; `reset` starts new ones. A copy or a pickle of the plant has none.

    Temperatures may be in K, degC or degF, pressures in Pa, kPa, bar or psi, powers in W, kW or MW, and valves in 1 or
    %. A load is that of one rack's group. `fmpy info FILE` prints an FMU's variables. A failure of the FMU raises
    `RuntimeError`.

    ```python
    with FMUPlant(
        file,
        cabinets=workload.cabinets,
        inputs={
            "supply": "T_set[{cabinet}]",
            "pressure": "dp[{cabinet}]",
            "valves": "valve[{cabinet},{group}]",
            "tower_setpoint": "T_tower_set",
            "loads": "Q[{cabinet},{group}]",
            "wet_bulb": "T_wb",
        },
        readings={
            "blades": "T_blade[{cabinet},{group}]",
            "supply": "T_supply[{cabinet}]",
            "hot_water": "T_hot",
            "cold_water": "T_cold",
            "fan_power": ["tower[{tower}].P_fan[1]", "tower[{tower}].P_fan[2]"],
            "pump_power": "P_pump[{cabinet}]",
        },
    ) as plant:
        day = simulate(Guideline36(), workload, plant=plant)
    ```

    Args:
        path: The .fmu file.
        cabinets: How many the model has.
        towers: Likewise.
        inputs: The FMU's variables for "supply", "pressure", "valves", "loads", "wet_bulb", and "tower_offset" or
            "tower_setpoint" (the wet bulb plus the offset). Each is a name in which {cabinet}, {group} and {tower}
            count from 1, or a list of all names with the groups innermost, or None if the FMU has no such input.
        readings: Likewise for the fields of `Readings`, of which the two heats may be left out. A power that is None
            reads 0, and one with several names for each number, such as a tower's cells, is their sum.
        input_units: By the keys of `inputs`, for variables that declare no unit.
        reading_units: Likewise for `readings`.
        substeps: The FMU advances this many times a step. Cold water and the powers are means over their ends.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        cabinets: int = 5,
        towers: int = 1,
        *,
        inputs: Names,
        readings: Names,
        input_units: Mapping[str, str] | None = None,
        reading_units: Mapping[str, str] | None = None,
        substeps: int = 5,
    ) -> None:
        for name, value in (("cabinets", cabinets), ("towers", towers), ("substeps", substeps)):
            COUNT.check(name, value)
        self.cabinets, self.towers, self._substeps = cabinets, towers, substeps
        self._file = Path(path).expanduser().resolve()
        self._description = _describe(self._file)
        wiring = _Wiring(self._description, cabinets, towers)
        self._inputs = wiring.inputs(inputs, input_units or {})
        self._readings = wiring.readings(readings, reading_units or {})
        self._running: _Instances | None = None
        self._steps = 0

    def reset(self, count: int) -> Readings:
        """Start `count` new instances, and return their first readings."""
        COUNT.check("count", count)
        # New instances, since many exporters implement fmi2Reset badly or not at all.
        self.close()
        self._running, self._steps = _Instances(), 0
        with self._closing_on_failure(self._running):
            self._running.start(self._file, self._description, count)
            return Readings(**self._read(self._running.fmus))

    def step(self, controls: Controls, loads: Array, wet_bulb: Array) -> Readings:
        """Run for 15 seconds under `controls`, `loads` [E, C, 3] in kW and `wet_bulb` [E] in °C."""
        if self._running is None:
            raise RuntimeError("The FMU is not running. Call `reset` before `step`.")
        fmus, length = self._running.fmus, STEP_SECONDS / self._substeps
        values = step_inputs(self, len(fmus), controls, loads, wet_bulb)
        for key, array in values.items():
            if not np.isfinite(array).all():
                raise ValueError(f"`{key}` must be finite, got {array}.")
        values["tower_setpoint"] = values["wet_bulb"][:, None] + values["tower_offset"]
        samples = []
        with self._closing_on_failure(self._running):
            for key, port in self._inputs.items():
                for fmu, row in zip(fmus, port.to_fmu(values[key]).tolist(), strict=True):
                    fmu.setReal(port.references, row)
            for substep in range(self._substeps):
                for fmu in fmus:
                    fmu.doStep(self._steps * STEP_SECONDS + substep * length, length)
                samples.append(self._read(fmus))
        self._steps += 1
        means = {key: np.mean([sample[key] for sample in samples], axis=0) for key in self._readings}
        return Readings(**means | {key: samples[-1][key] for key in _AT_THE_END})

    def close(self) -> None:
        """Free the instances, and remove their files."""
        if self._running is not None:
            running, self._running = self._running, None
            running.release()

    def __enter__(self) -> "FMUPlant":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None}

    def _read(self, fmus: list[FMU2Slave]) -> dict[str, Array]:
        readings = {}
        for key, port in self._readings.items():
            values = np.array([fmu.getReal(port.references) if port.names else [] for fmu in fmus])
            if not np.isfinite(values).all():
                index, column = np.argwhere(~np.isfinite(values))[0]
                raise RuntimeError(
                    f"{port.names[column]!r} of {self._file} is {values[index, column]} in environment {index}, after "
                    f"{self._steps} steps. Check the model and the units of its inputs, then call `reset`."
                )
            readings[key] = port.from_fmu(values)
        return readings

    @contextlib.contextmanager
    def _closing_on_failure(self, running: "_Instances") -> Iterator[None]:
        """After a failure or an interruption, the instances no longer agree on the time."""
        try:
            yield
        except BaseException as error:
            running.abandon(is_fatal=isinstance(error, FMICallException) and error.status == fmi2Fatal)
            self.close()
            if isinstance(error, FMICallException):
                raise RuntimeError(
                    f"{self._file} failed after {self._steps} steps: {error} See what it printed, and check the units "
                    "of its inputs; then call `reset`."
                ) from None
            raise


class _Instances:
    """Running instances and their unpacked files, which are released at the latest when Python exits."""

    def __init__(self) -> None:
        self.fmus: list[FMU2Slave] = []
        self._healthy: list[FMU2Slave] = []
        self._folder = Path(tempfile.mkdtemp(prefix="hf_optim_fmu_"))
        self.release = weakref.finalize(self, _release, self.fmus, self._healthy, self._folder, os.getpid())

    def start(self, file: Path, description: ModelDescription, count: int) -> None:
        tolerance = getattr(description.defaultExperiment, "tolerance", None)  # FMPy leaves it as text
        for index in range(count):
            # A library with global state is loaded from a copy for each instance, which gives each its own.
            if index == 0 or description.coSimulation.canBeInstantiatedOnlyOncePerProcess:
                folder = fmpy.extract(file, self._folder / str(index))
            try:
                with contextlib.chdir(Path.cwd()):  # FMPy stays in the library's folder if loading fails
                    fmu = fmpy.instantiate_fmu(str(folder), description, "CoSimulation")
            except Exception as error:  # FMPy raises nothing narrower
                raise RuntimeError(
                    f"{file} could not be started: {error} It may need its exporter's licence or libraries."
                ) from error
            self.fmus.append(fmu)
            fmu.setupExperiment(tolerance=float(tolerance) if tolerance else None)
            fmu.enterInitializationMode()
            fmu.exitInitializationMode()
            self._healthy.append(fmu)

    def abandon(self, *, is_fatal: bool) -> None:
        """The standard forbids terminating after an error, and any call after a fatal one."""
        self._healthy.clear()
        if is_fatal:
            self.fmus.clear()


def _release(fmus: list[FMU2Slave], healthy: list[FMU2Slave], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked worker must leave its parent's files
        return
    for fmu in healthy:
        with contextlib.suppress(FMICallException):
            fmu.terminate()
    for fmu in fmus:
        fmu.freeInstance()
    shutil.rmtree(folder, ignore_errors=True)


def _describe(file: Path) -> ModelDescription:
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. Pass the path of an .fmu file.")
    try:
        # Exporters often break the schema in harmless ways, and what we use is checked later.
        description = fmpy.read_model_description(file, validate=False)
    except Exception as error:  # from zipfile, lxml or FMPy
        raise ValueError(f"{file} is not a readable FMU ({error}). Export it again.") from None
    if description.fmiVersion != "2.0" or description.coSimulation is None:
        kind = "for co-simulation" if description.coSimulation else "without co-simulation"
        raise ValueError(f"{file} is FMI {description.fmiVersion} {kind}. Export it as FMI 2.0 for co-simulation.")
    platforms = fmpy.supported_platforms(file)
    if fmpy.platform not in platforms:
        remedy = "Build one with `fmpy compile`" if "c-code" in platforms else "Export it for this platform"
        raise ValueError(f"{file} has no binary for {fmpy.platform}, only {platforms}. {remedy}.")
    return description
