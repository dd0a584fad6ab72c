import copy
import inspect
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from fmpy.validation import validate_fmu
from scipy.linalg import expm

from hf_optim import cooling
from hf_optim.cooling import Controls, FMUPlant, Guideline36, Plant, Workload, generate_workload, simulate
from tests.cooling.lumped import compile_library, describe, pack

INPUTS = {
    "supply": "T_set[{cabinet}]",
    "pressure": ["dp[1]", "dp[2]"],
    "valves": "valve[{cabinet},{group}]",
    "tower_setpoint": "T_tower_set",
    "loads": "Q[{cabinet},{group}]",
    "wet_bulb": "T_wb",
}
READINGS = {
    "blades": "T_blade[{cabinet},{group}]",
    "supply": "T_supply[{cabinet}]",
    "hot_water": "T_hot",
    "cold_water": "T_cold",
    "fan_power": ["tower[{tower}].P_fan[1]", "tower[{tower}].P_fan[2]"],
    "pump_power": "P_pump[{cabinet}]",
}
START = 300 - 273.15


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_library(tmp_path_factory.mktemp("build"))


@pytest.fixture
def file(library, tmp_path):
    return pack(tmp_path / "lumped.fmu", library, describe())


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def plant_of(file, cabinets=2, inputs=(), readings=(), **options):
    return FMUPlant(file, cabinets, inputs=INPUTS | dict(inputs), readings=READINGS | dict(readings), **options)


def drawn(count, seed=0):
    rng = np.random.default_rng(seed)
    setpoints = rng.uniform(20, 40, (count, 2)), rng.uniform(25, 38, (count, 2))
    controls = Controls(*setpoints, rng.dirichlet([2, 2, 2], (count, 2)), rng.uniform(3, 15, (count, 1)))
    return controls, rng.uniform(20, 140, (count, 2, 3)), rng.uniform(0, 15, count)


def exact_step(blades, supply, controls, loads):
    """The matrix exponential of (blade, supply, 1), in °C and kW."""
    rate = 0.05 * 6894.757293 * controls.pressure[..., None] * controls.valves / 1e5
    system = np.zeros((*blades.shape, 3, 3))
    system[..., 0, :] = np.stack([-rate, rate, loads / 100], -1)
    system[..., 1, 1], system[..., 1, 2] = -1 / 40, controls.supply[..., None] / 40
    state = np.stack(np.broadcast_arrays(blades, supply[..., None], 1.0), -1)
    end = np.einsum("...ij,...j->...i", expm(15 * system), state)
    return end[..., 0], end[..., 0, 1]


def test_the_tests_fmu_keeps_to_the_standard(file):
    assert validate_fmu(str(file)) == []


@pytest.mark.parametrize("global_state", [False, True])
def test_each_environment_follows_the_exact_solution(file, tmp_path, global_state):
    if global_state:
        once = describe().replace("<CoSimulation", '<CoSimulation canBeInstantiatedOnlyOncePerProcess="true"')
        pack(file, compile_library(tmp_path, "-DGLOBAL_STATE"), once)
    blades, supply, cold = np.full((3, 2, 3), START), np.full((3, 2), START), np.full((3, 1), START)
    with plant_of(file) as plant:
        assert isinstance(plant, Plant)
        np.testing.assert_allclose(plant.reset(3).blades, blades)
        for seed in range(6):
            controls, loads, wet_bulb = drawn(3, seed)
            wet_bulb /= 10  # the water must stay above it
            readings = plant.step(controls, loads, wet_bulb)
            blades, supply = exact_step(blades, supply, controls, loads)
            target = wet_bulb[:, None] + controls.tower_offset
            path = target + (cold - target) * np.exp(-np.array([3, 6, 9, 12, 15]) / 60)
            cold = path[:, -1:]
            expected = {
                "blades": blades,
                "supply": supply,
                "hot_water": cold[:, 0] + 5,
                "cold_water": path.mean(1, keepdims=True),
                "fan_power": (300 / (path - wet_bulb[:, None])).mean(1, keepdims=True),
                "pump_power": 0.03 * 6.894757293 * controls.pressure,
                "rejected_heat": np.zeros(3),
                "recovered_heat": np.zeros(3),
            }
            for key, values in expected.items():
                np.testing.assert_allclose(getattr(readings, key), values, rtol=1e-6, strict=True, err_msg=key)


def test_simulate_runs_a_controller_on_it(file):
    generated = generate_workload(2)
    workload = Workload(generated.loads[:40], generated.wet_bulb[:40])
    with plant_of(file) as plant:
        day, again = (simulate(Guideline36(), workload, plant=plant) for _ in range(2))
    blades, supply = np.full((2, 3), START), np.full(2, START)
    for step in range(40):
        controls = Controls(*(values[step] for values in day.controls))
        blades, supply = exact_step(blades, supply, controls, workload.loads[step])
        np.testing.assert_allclose(day.readings.blades[step], blades, rtol=1e-6)
    assert np.ptp(day.controls.supply) > 0
    np.testing.assert_array_equal(again.observations, day.observations)


def test_units_that_the_fmu_does_not_declare_must_be_given(file, library, tmp_path):
    bare = pack(tmp_path / "bare.fmu", library, describe().replace('<Real unit="W"', "<Real"))
    with pytest.raises(ValueError, match=r"'Q\[1,1\]' no unit.*input_units=\{'loads': UNIT\}"):
        plant_of(bare)
    units = {"input_units": {"loads": "W"}, "reading_units": {"fan_power": "W", "pump_power": "kW"}}
    with plant_of(bare, **units) as given, plant_of(file) as declared:
        given.reset(1), declared.reset(1)
        ours, theirs = given.step(*drawn(1)), declared.step(*drawn(1))
    np.testing.assert_array_equal(ours.blades, theirs.blades)
    np.testing.assert_allclose(ours.pump_power, 1000 * theirs.pump_power)


def test_an_offset_in_kelvin_is_a_difference_and_none_is_not_connected(file):
    inputs = {key: names for key, names in INPUTS.items() if key != "tower_setpoint"}
    inputs |= {"tower_offset": "T_tower_set", "loads": None}
    readings = READINGS | {"pump_power": None, "cold_water": "T_tower_set", "rejected_heat": "Q[1,1]"}
    with FMUPlant(file, 2, inputs=inputs, readings=readings, substeps=1) as plant:
        plant.reset(1)
        readings = plant.step(*drawn(1))
    np.testing.assert_allclose(readings.cold_water + 273.15, drawn(1)[0].tower_offset)
    assert (readings.pump_power.tolist(), readings.rejected_heat.tolist()) == ([[0, 0]], [0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cabinets": 3}, r"'T_set\[3\]', which the FMU does not have"),
        ({"inputs": {"wet_bulb": "Twb"}}, r"Is it one of \['T_wb'"),
        ({"inputs": {"wetbulb": "T_wb"}}, r"the keys \['wetbulb'\]"),
        ({"inputs": {"wet_bulb": "T_hot"}}, "cannot be set"),
        ({"inputs": {"wet_bulb": "T_tower_set"}}, "set twice"),
        ({"inputs": {"tower_offset": "T_tower_set"}}, "either 'tower_offset'"),
        ({"inputs": {"loads": "Q[{cabinet},1]"}}, "names 2 variables, but the plant needs 6"),
        ({"inputs": {"supply": "T_set[{rack}]"}}, r"only \['cabinet'\]"),
        ({"readings": {"hot_water": ["T_hot", "T_cold"]}}, "needs 1"),
        ({"readings": {"hot_water": "dp[1]"}}, "the unit 'Pa'"),
        ({"readings": {"blades": None}}, "controllers observe it"),
        ({"input_units": {"loads": "kW"}}, "in W, but `input_units` says kW"),
        ({"input_units": {"loads": "hp"}}, "must be one of"),
        ({"reading_units": {"rejected_heat": "W"}}, "names no variable"),
        ({"substeps": 0}, "`substeps`"),
    ],
)
def test_a_wrong_mapping_is_refused_before_any_code_is_loaded(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        plant_of(pack(tmp_path / "empty.fmu", b"", describe()), **options)


def test_files_that_cannot_run_are_refused(tmp_path, scratch):
    file, before = tmp_path / "model.fmu", Path.cwd()
    with pytest.raises(FileNotFoundError, match="no file"):
        plant_of(file)
    file.write_text("model Lumped end Lumped;")
    with pytest.raises(ValueError, match="not a readable FMU"):
        plant_of(file)
    with pytest.raises(ValueError, match="without co-simulation"):
        plant_of(pack(file, b"", describe().replace("CoSimulation", "ModelExchange")))
    with pytest.raises(ValueError, match="no binary for"):
        plant_of(pack(file, b"", describe(), platform="other"))
    with pytest.raises(ValueError, match=r"`inputs` lacks \['supply'"):
        FMUPlant(pack(file, b"", describe()), 2, inputs={}, readings=READINGS)
    with pytest.raises(RuntimeError, match="could not be started"):
        plant_of(file).reset(1)
    assert (Path.cwd(), list(scratch.iterdir())) == (before, [])


def test_a_failure_stops_the_plant_until_it_is_reset(file, scratch):
    controls, loads, wet_bulb = drawn(2)
    with plant_of(file) as plant:
        plant.reset(2)
        with pytest.raises(ValueError, match=r"`loads` must have the shape \(2, 2, 3\)"):
            plant.step(controls, loads[:1], wet_bulb)
        with pytest.raises(ValueError, match="`wet_bulb` must be finite"):
            plant.step(controls, loads, wet_bulb * np.nan)
        first = plant.step(controls, loads, wet_bulb)
        with pytest.raises(RuntimeError, match="after 1 steps: fmi2DoStep failed"):
            plant.step(controls, -loads, wet_bulb)
        assert not list(scratch.iterdir())
        with pytest.raises(RuntimeError, match="Call `reset`"):
            plant.step(controls, loads, wet_bulb)
        plant.reset(2)
        np.testing.assert_array_equal(plant.step(controls, loads, wet_bulb).blades, first.blades)
        with pytest.raises(RuntimeError, match=r"'P_pump\[1\]' of .* is nan in environment 1"):
            plant.step(controls._replace(pressure=controls.pressure * [[1], [-1]]), loads, wet_bulb)


def test_nothing_is_left_behind_and_a_copy_stands_apart(file, scratch):
    plant = plant_of(file)
    plant.reset(3), plant.reset(1)
    other = copy.deepcopy(plant)
    other.reset(1)
    assert len(list(scratch.iterdir())) == 2
    expected = plant.step(*drawn(1))
    plant.close(), plant.close()
    np.testing.assert_array_equal(other.step(*drawn(1)).blades, expected.blades)
    del other
    assert not list(scratch.iterdir())


def test_the_docstrings_example_runs(file, tmp_path):
    (tmp_path / "hall.csv").write_text("time_s,cdu01_kw,cdu02_kw,wet_bulb_c\n0,810,640,9\n300,990,655,9.5\n")
    names = {**globals(), "file": file, "workload": cooling.read_workload(tmp_path / "hall.csv")}
    exec(re.search(r"```python\n(.*?)```", inspect.getdoc(FMUPlant), re.DOTALL)[1], names)
    day = names["day"]
    assert day.readings.blades.shape == (40, 2, 3)
    assert day.pump_power == pytest.approx(0.03 * 6.894757 * day.controls.pressure.sum(1).mean())
