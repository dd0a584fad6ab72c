import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

from hf_optim import cooling
from hf_optim.cooling import Controls, Layout, LiquidCoolingParallelEnv, Readings, ReducedOrderPlant
from hf_optim.cooling.simulation import energy_rewards, published_rewards

NAME = "hf_optim.cooling:LiquidCooling-v0"
WORKLOAD = cooling.generate_workload()


@pytest.mark.parametrize("reward", ["energy", "published"])
def test_both_libraries_checkers_pass_without_a_warning(reward):
    def parallel():
        return LiquidCoolingParallelEnv(plant=ReducedOrderPlant(3, 2), reward=reward, episode_steps=20)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gymnasium.make(NAME, reward=reward).unwrapped)
        parallel_api_test(parallel(), num_cycles=50)
        parallel_seed_test(parallel, num_cycles=50)


def test_the_three_environments_are_one_site():
    options = {"workload": WORKLOAD, "episode_steps": 5, "temperature_limit": 35}
    single, parallel = gymnasium.make(NAME, **options), LiquidCoolingParallelEnv(**options)
    vector = gymnasium.make_vec(NAME, 1, **options)
    for env in (single, parallel, vector):
        env.reset(seed=3)
    for number, action in enumerate(np.random.default_rng(0).uniform(-1, 1, (5, 26)), start=1):
        observation, reward, _, is_over, info = single.step(action)
        parts, rewards, _, are_over, _ = parallel.step(
            dict(zip(parallel.agents, np.split(action, range(5, 26, 5)), strict=True))
        )
        batch = vector.step(action[None])
        assert observation.tolist() == batch[0][0].tolist() == np.concatenate(list(parts.values())).tolist()
        assert reward == batch[1][0] == pytest.approx(rewards["tower_0"])
        assert reward <= -info["fan_power"] - info["pump_power"] + 1e-9
        assert is_over == batch[3][0] == are_over["cabinet_0"] == (number == 5)
    assert vector.step(action[None])[0][0].tolist() == single.reset()[0].tolist() and not parallel.agents


def test_an_observation_names_the_coming_loads_and_the_last_steps_readings():
    day = cooling.simulate(cooling.FixedSetpoints(), cooling.Workload(WORKLOAD.loads[:9], WORKLOAD.wet_bulb[:9]))
    (cabinets, towers), last, loads = day.layout.split_observation(day.observations[8]), day.readings, WORKLOAD.loads[8]
    assert cabinets[2] == pytest.approx([*last.blades[7, 2], *loads[2], last.supply[7, 2], last.cold_water[7, 0]])
    water = last.fan_power[7, 0], last.cold_water[7, 0], last.hot_water[7], WORKLOAD.wet_bulb[8]
    assert towers[0] == pytest.approx([*water, last.blades[7].max(), loads.max(), loads.mean()])


def test_actions_are_clipped_and_valves_add_up_to_one():
    controls = Layout(2, 1).decode([-7, 7, 1, 1, 9, 0, 0, -1, -1, -5, 0.5])
    assert (controls.supply.tolist(), controls.pressure.tolist(), controls.tower_offset.tolist()) == (
        [20, 30],
        [38, 31.5],
        [12],
    )
    assert controls.valves == pytest.approx(np.full((2, 3), 1 / 3))


@pytest.mark.parametrize(
    ("action", "message"), [([0] * 25 + [np.nan], "not finite"), ([np.inf] * 26, "not finite"), ([0], "shape")]
)
def test_a_bad_action_raises_and_leaves_the_site_alone(action, message):
    env, untouched = (cooling.LiquidCoolingEnv(workload=WORKLOAD) for _ in range(2))
    env.reset(seed=0)
    untouched.reset(seed=0)
    with pytest.raises(ValueError, match=message):
        env.step(action)
    assert env.step(np.zeros(26))[0].tolist() == untouched.step(np.zeros(26))[0].tolist()


def test_the_rewards_by_hand():
    blades, valves = np.array([[[50.0, 50, 50], [52, 47, 51]]]), np.full((1, 2, 3), 1 / 3)
    readings = Readings(blades, None, None, None, np.array([[0, 82.027]]), np.array([[3.0, 4.0]]), None, None)
    loads = np.array([[[340 / 3] * 3, [0, 170, 340]]])
    cabinets, towers = published_rewards(readings, Controls(None, None, valves, None), loads)
    assert cabinets[0] == pytest.approx([6 + 3, 6 - (2 / 3 + 1 / 3 + 4 / 3) + 3]) and towers[0] == pytest.approx([2, 1])
    assert energy_rewards(readings, limit=50, penalty=10)[0][0].tolist() == [-3, -34]


def test_environments_that_are_handed_one_plant_do_not_share_it():
    class Own(ReducedOrderPlant):
        pass

    options = {"vectorization_mode": "sync", "workload": WORKLOAD, "episode_steps": None}
    batch = gymnasium.make_vec(NAME, 2, plant=ReducedOrderPlant(), **options)
    batch.reset()
    first, second = batch.step(np.zeros((2, 26)))[0]
    assert first.tolist() == second.tolist()
    batch = gymnasium.make_vec(NAME, 2, plant=Own(), **options)
    batch.reset()
    with pytest.raises(RuntimeError, match="a plant of its own"):
        batch.step(np.zeros((2, 26)))


@pytest.mark.parametrize(("most", "length"), [(3, 3), (9, 5)])
def test_max_episode_steps_cuts_a_batch_as_it_does_one_environment(most, length):
    options = {"workload": WORKLOAD, "episode_steps": 5, "max_episode_steps": most}
    for env in (gymnasium.make(NAME, **options), gymnasium.make_vec(NAME, 2, **options)):
        env.reset(seed=0)
        ends = [np.all(env.step(env.action_space.sample())[3]) for _ in range(length)]
        assert ends == [False] * (length - 1) + [True]


def test_the_published_reward_refuses_a_penalty():
    with pytest.raises(ValueError, match="`penalty` changes nothing"):
        LiquidCoolingParallelEnv(reward="published", penalty=3)
