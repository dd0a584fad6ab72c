import math

import numpy as np
import pytest
from scipy.integrate import solve_bvp

from hf_optim import cooling
from hf_optim.cooling import FixedSetpoints, Guideline36, HeatRecovery, Layout, ReducedOrderPlant, Workload, simulate
from hf_optim.cooling.physics import exchanger_conductance, tower


def constant(load, wet_bulb, steps, cabinets=5):
    return Workload(np.full((steps, cabinets, 3), load), np.full(steps, wet_bulb))


def random_inputs(plant, count, rng):
    layout = Layout(plant.cabinets, plant.towers)
    controls = layout.decode(rng.uniform(-1, 1, (count, layout.action_size)))
    return controls, rng.uniform(0, 150, (count, plant.cabinets, 3)), rng.uniform(-5, 15, count)


def test_a_constant_load_settles_where_the_worked_example_does():
    day = simulate(FixedSetpoints(tower_offset=5.56), constant(60, 10, 1000))
    assert (day.readings.blades[-1].mean(), day.readings.fan_power[-1, 0]) == pytest.approx((40.5, 16.3), abs=0.15)
    assert day.pump_power == pytest.approx(5 * (27.5 * 6894.76) ** 2 / 14_667 / 850e3)
    assert day.readings.rejected_heat[-1] == pytest.approx(45 * 60)


def test_a_layout_holds_plain_counts():
    assert repr(Layout(np.int64(2), np.int64(1))) == "Layout(cabinets=2, towers=1)"
    with pytest.raises(ValueError, match="`towers` must be"):
        Layout(2, 0)


def stored_heat(readings):
    """kJ above 0 °C, with the capacities that the manual gives."""
    towers = readings.cold_water.shape[1]
    return 3 * 115 * readings.blades.sum((1, 2)) + 630 * readings.supply.sum(1) + towers * 100_000 * readings.hot_water


@pytest.mark.parametrize("sizes", [(1, 1), (5, None), (7, 3)])
@pytest.mark.parametrize("recovery", [None, HeatRecovery()])
def test_energy_is_conserved_and_no_water_is_colder_than_the_wet_bulb(sizes, recovery):
    plant, rng = ReducedOrderPlant(*sizes, heat_recovery=recovery), np.random.default_rng(0)
    readings = plant.reset(4)
    for _ in range(100):
        controls, loads, wet_bulb = random_inputs(plant, 4, rng)
        before, is_above = stored_heat(readings), readings.hot_water > wet_bulb + 1
        readings = plant.step(controls, loads, wet_bulb)
        net = 3 * loads.sum((1, 2)) - readings.rejected_heat - readings.recovered_heat
        assert stored_heat(readings) - before == pytest.approx(15 * net, abs=1e-6)
        assert (readings.cold_water >= wet_bulb[:, None])[is_above].all()


def test_environments_of_a_batch_do_not_touch_each_other():
    batch, alone = ReducedOrderPlant(7), ReducedOrderPlant(7)
    batch.reset(3)
    for seed in range(5):
        controls, loads, wet_bulb = random_inputs(batch, 3, np.random.default_rng(seed))
        together = batch.step(controls, loads, wet_bulb)
        single = alone.step(cooling.Controls(*(part[2:] for part in controls)), loads[2:], wet_bulb[2:])
        assert all(np.array_equal(a[2:], b) for a, b in zip(together, single, strict=True))


def test_two_towers_cool_twice_the_cabinets_alike_and_recovery_spares_the_fans():
    one, two = (simulate(FixedSetpoints(), constant(80, 12, 200, cabinets)) for cabinets in (5, 10))
    assert (two.power, two.peak_temperature) == pytest.approx((2 * one.power, one.peak_temperature))
    day = simulate(FixedSetpoints(), constant(80, 12, 200), plant=ReducedOrderPlant(heat_recovery=HeatRecovery()))
    assert day.readings.recovered_heat[-1] == pytest.approx(70 * (day.readings.hot_water[-1] - 15), rel=1e-3)
    assert day.fan_power < 0.9 * one.fan_power


@pytest.mark.parametrize("flow", [50.0, 83.6, 120.0])
def test_the_exchanger_against_its_differential_equation(flow):
    def slopes(x, temperatures):
        return -60 * (temperatures[0] - temperatures[1]) / np.array([[flow], [83.6]])

    grid = np.linspace(0, 1, 9)
    solved = solve_bvp(slopes, lambda a, b: [a[0] - 1, b[1]], grid, np.zeros((2, 9)), tol=1e-8)
    assert exchanger_conductance(flow) == pytest.approx(flow * (1 - solved.y[0, -1]), rel=1e-6)


def test_the_tower_runs_no_faster_than_its_setpoint_needs():
    needed = 1 - math.exp(-0.887 * 0.5**0.6)
    assert tower(20.0, 10.0, 10 * (1 - needed)) == pytest.approx((20 - 10 * needed, 74.57 / 8))
    assert tower(20.0, 10.0, 3.0) == pytest.approx((10 + 10 * math.exp(-0.887), 74.57))
    assert tower(20.0, 10.0, 12.0) == (20.0, 0.0)


def test_trim_and_respond_by_hand():
    layout, rule = Layout(3, 1), Guideline36(supply=39.95, valves="proportional", max_response=0.7)
    observation = np.zeros(layout.observation_size, dtype=np.float32)
    layout.split_observation(observation)[0][:, :6] = [
        [40, 40, 40, 1, 1, 2],
        [51, 40, 40, 0, 0, 0],
        [51, 51, 51, 0, 0, 9],
    ]
    rule.reset(layout)
    chosen = [layout.decode(rule.act(observation)) for _ in range(17)]
    expected = [[39.95] * 3, [40, 39.75, 39.35], [40, 39.75, 39.35], [40, 39.55, 38.75]]
    assert np.array([chosen[step].supply for step in (7, 8, 15, 16)]) == pytest.approx(np.array(expected), abs=1e-5)
    assert chosen[0].valves == pytest.approx(np.array([[0.25, 0.25, 0.5], [1 / 3] * 3, [0, 0, 1]]))


def test_a_seed_fixes_the_workload():
    first, again, other = (cooling.generate_workload(2, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.loads, again.loads) and not np.array_equal(first.loads, other.loads)
    assert first.loads.shape == (5760, 2, 3) and 20 <= first.loads.min() < 50 < 120 < first.loads.max() <= 145


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: constant(60_000, 10, 5), r"`loads` is 60000 at \[0, 0, 0\].*unit"),
        (lambda: constant(60, math.nan, 5), "`wet_bulb` is nan"),
        (lambda: Workload(np.ones((5, 3)), np.ones(5)), "shape"),
        (lambda: FixedSetpoints(pressure=60), "from 25 to 38"),
        (lambda: simulate(FixedSetpoints(), constant(1, 1, 5, 2), plant=ReducedOrderPlant()), "same `cabinets`"),
        (lambda: ReducedOrderPlant().step(*random_inputs(ReducedOrderPlant(2), 1, np.random.default_rng(0))), "shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
