import json
import random
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from scipy import stats

from hf_optim.cooling import FixedSetpoints, Layout, Policy, ReducedOrderPlant, Workload, simulate, train_policy
from hf_optim.cooling.policy import Actor
from hf_optim.cooling.ppo import ActorEnv, Learner
from hf_optim.cooling.simulation import Simulation
from tests.cli import hub
from tests.formats import FIXTURES

FIXTURE = FIXTURES / "cooling_policy_v1"
KINDS = ["shared", "per_unit", "central"]
STEADY = Workload(np.full((60, 2, 3), [50.0, 60.0, 70.0]), np.full(60, 10.0))
TINY = {"workload": STEADY, "steps": 64, "num_envs": 2, "hidden_size": 4, "progress": False}


@pytest.fixture(autouse=True)
def few_gradient_steps(monkeypatch):
    monkeypatch.setattr("hf_optim.cooling.ppo._MINIBATCHES", 2)
    monkeypatch.setattr("hf_optim.cooling.ppo._EPOCHS", 1)


def observations(layout, *shape):
    return np.random.default_rng(0).uniform(10, 60, (*shape, layout.observation_size)).astype(np.float32)


def scrambled(module):
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    return module


def random_policy(kind, layout):
    policy = Policy(kind, layout, 8)
    scrambled(policy._actors)
    return policy


def same_actions(first, second):
    seen = observations(first.layout, 5)
    return np.array_equal(first.act(seen), second.act(seen))


def test_the_log_density_is_a_gaussians_plus_a_dirichlets_and_peaks_at_the_deterministic_choice():
    actor, features = scrambled(Actor(2, 1, 8)), torch.from_numpy(observations(Layout(2, 1), 4))
    with torch.no_grad():
        (choices, densities), modes = actor.sample(features), actor(features)
        assert torch.equal(actor.log_prob(features, choices), densities)
        assert (actor.log_prob(features, modes) > densities).all()
        spread, concentration = actor.log_spread.exp().numpy(), actor.log_concentration.exp().numpy()
    for choice, mode, density in zip(choices.double().numpy(), modes.double().numpy(), densities, strict=True):
        expected = stats.norm.logpdf(choice[:5], mode[:5], spread).sum()
        for valves, alpha in zip(choice[5:].reshape(2, 3), 1 + concentration * mode[5:].reshape(2, 3), strict=True):
            expected += stats.dirichlet.logpdf(valves / valves.sum(), alpha)
        assert density.item() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_an_untrained_policy_opens_the_valves_in_proportion_to_the_loads(kind):
    layout = Layout(3, 2)
    rule, seen = (
        FixedSetpoints(supply=30, pressure=31.5, tower_offset=9, valves="proportional"),
        observations(layout, 2, 4),
    )
    rule.reset(layout)
    np.testing.assert_allclose(Policy(kind, layout).act(seen), rule.act(seen), atol=0.08)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_gets_its_rows_actions_and_only_the_central_actor_sees_other_units(kind):
    layout = Layout(3, 2)
    policy, seen = random_policy(kind, layout), observations(layout, 4)
    actions = policy.act(seen)
    assert actions.dtype == np.float32
    assert np.abs(actions).max() <= 1
    np.testing.assert_allclose([policy.act(row) for row in seen], actions, atol=1e-5)
    seen[:, 8:16] += 5  # the second cabinet
    changed = np.flatnonzero((policy.act(seen) != actions).any(0))
    assert (set(changed) <= set(range(5, 10))) == (kind != "central")
    assert {7, 8, 9} <= set(changed)


def test_only_a_shared_policy_fits_another_site():
    shared, seen = random_policy("shared", Layout(1, 1)), observations(Layout(1, 1))
    small = shared.act(seen)
    shared.reset(Layout(2, 1))
    np.testing.assert_allclose(shared.act(np.r_[seen[:8], seen]), np.r_[small[:5], small], atol=1e-5)
    with pytest.raises(ValueError, match="has 23 numbers"):
        shared.act(seen)
    with pytest.raises(ValueError, match="use the kind 'shared'"):
        simulate(Policy("per_unit", Layout(3, 1)), STEADY)


@pytest.mark.parametrize(
    ("kind", "name", "rewards"),
    [
        ("shared", "cabinets", lambda step: step.cabinet_rewards),
        ("shared", "towers", lambda step: step.tower_rewards),
        ("per_unit", "cabinet_1", lambda step: step.cabinet_rewards[:, 1]),
        ("per_unit", "tower_1", lambda step: step.tower_rewards[:, 1]),
        ("central", "site", lambda step: step.reward),
    ],
)
def test_an_actor_is_trained_on_what_it_will_see_and_set_and_on_its_own_reward(kind, name, rewards):
    policy = random_policy(kind, Layout(2, 2))
    sites, twin = (Simulation(3, plant=ReducedOrderPlant(2, 2), temperature_limit=30.0) for _ in range(2))
    seat = ActorEnv(policy, name, sites)
    seat.seed(7)
    features, observation = seat.reset(), twin.reset(np.random.default_rng(7))
    for _ in range(3):
        features, earned, *_ = seat.step(seat.actor(torch.from_numpy(features)).detach().numpy())
        step = twin.step(policy.act(observation))
        observation = step.observation
        np.testing.assert_allclose(earned, rewards(step).ravel() * seat._reward_scale, rtol=1e-4)


def test_training_slows_the_pumps_and_fans_that_a_light_load_does_not_need():
    light = Workload(np.full((200, 5, 3), 50.0), np.full(200, 5.0))
    before = simulate(Policy("shared", Layout()), light)
    policy = train_policy(workload=light, steps=8192, num_envs=32, hidden_size=16, learning_rate=0.01, progress=False)
    after = simulate(policy, light)
    assert after.pump_power < 0.85 * before.pump_power
    assert after.fan_power < 0.85 * before.fan_power
    assert after.share_over_limit == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_decides_the_policy_and_leaves_the_global_generators_alone(kind):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    policy = train_policy(kind, reward="published", **TINY)
    assert states() == before
    torch.rand(1)
    assert same_actions(policy, train_policy(kind, reward="published", **TINY))
    assert not same_actions(policy, train_policy(kind, reward="published", seed=1, **TINY))


def test_a_killed_training_resumes_to_the_same_policy(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_optim.cooling.ppo._ROLLOUTS_PER_TURN", 1)
    options, take_turn, turns = TINY | {"steps": 128}, Learner.take_turn, []
    unbroken = train_policy(**options)

    def killed_in_the_fourth(*args):
        turns.append(take_turn(*args))
        if len(turns) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Learner, "take_turn", killed_in_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        train_policy(output_dir=tmp_path, **options)
    assert same_actions(train_policy(output_dir=tmp_path, **options), unbroken)
    assert len(turns) == 6
    assert same_actions(Policy.from_pretrained(tmp_path), unbroken)


def test_an_output_dir_with_other_work_is_refused(tmp_path):
    for fixture in (FIXTURE, FIXTURES / "cooling_training_v1"):
        shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        train_policy(output_dir=tmp_path, seed=1, **TINY)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        train_policy(output_dir=tmp_path, **TINY | {"workload": Workload(STEADY.loads + 1, STEADY.wet_bulb)})
    (tmp_path / "checkpoint.safetensors").write_text("cut short")
    with pytest.raises(ValueError, match="is no checkpoint"):
        train_policy(output_dir=tmp_path, **TINY)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        train_policy(output_dir=tmp_path, **TINY)


class Hotter(ReducedOrderPlant):
    def __init__(self, kelvins):
        self.kelvins = kelvins
        super().__init__(2)

    def step(self, controls, loads, wet_bulb):
        return super().step(controls, loads, wet_bulb + self.kelvins)


def test_the_policy_of_another_plant_is_not_taken_for_this_ones(tmp_path):
    first = train_policy(plant=Hotter(0), output_dir=tmp_path, **TINY)
    assert same_actions(train_policy(plant=Hotter(0), output_dir=tmp_path, **TINY), first)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        train_policy(plant=Hotter(9), output_dir=tmp_path, **TINY)
    second = train_policy(plant=Hotter(9), output_dir=tmp_path, overwrite_output_dir=True, **TINY)
    assert same_actions(Policy.from_pretrained(tmp_path), second) and not same_actions(first, second)


def test_saving_replaces_nothing_unasked(tmp_path):
    first, second = train_policy(output_dir=tmp_path, **TINY), train_policy(seed=1, **TINY)
    (tmp_path / "README.md").write_text("edited")
    first.save_pretrained(tmp_path)
    train_policy(output_dir=tmp_path, **TINY)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        second.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "edited"
    second.save_pretrained(tmp_path, overwrite_output_dir=True)
    with pytest.raises(ValueError, match="overwrite_output_dir"):
        train_policy(output_dir=tmp_path, **TINY)
    assert same_actions(Policy.from_pretrained(tmp_path), second)


@pytest.mark.parametrize(
    "options",
    [{"kind": "both"}, {"steps": 0}, {"reward": "heat"}, {"margin": -1}, {"temperature_limit": "50"}, {"seed": -1}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        train_policy(**TINY | options)


@pytest.mark.parametrize("name", ["temperature_limit", "margin", "penalty"])
def test_the_published_reward_refuses_what_it_would_ignore(name):
    with pytest.raises(ValueError, match=f"`{name}` changes nothing"):
        train_policy(reward="published", **{name: 10.0}, **TINY)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_policy_acts_the_same(kind, tmp_path):
    policy = random_policy(kind, Layout(3, 2))
    policy.save_pretrained(tmp_path)
    assert same_actions(policy, Policy.from_pretrained(str(tmp_path)))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "Upgrade hf_optim"), ({"hidden_size": 5}, "size mismatch"), ({"kind": 1}, "`kind`")],
)
def test_a_newer_or_damaged_policy_is_refused(change, message, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no cooling_policy\.json"):
        Policy.from_pretrained(tmp_path)
    file = shutil.copytree(FIXTURE, tmp_path / "policy") / "cooling_policy.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        Policy.from_pretrained(file.parent)


def test_a_pushed_policy_has_a_card_whose_example_loads_it(tmp_path, monkeypatch):
    policy, secret = Policy.from_pretrained(FIXTURE), "hf_" + "x" * 30
    with hub.serve() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        assert policy.push_to_hub("cooler", token=secret).startswith(server.url)
    files = dict(server.uploads)
    assert set(files) == {"README.md", "cooling_policy.json", "cooling_policy.safetensors"}
    assert server.authorizations - {None} == {f"Bearer {secret}"}
    assert not any(secret.encode() in content for content in files.values())
    card = huggingface_hub.ModelCard(files["README.md"].decode())
    assert card.data.pipeline_tag == "reinforcement-learning"
    assert '"temperature_limit": 50.0' in card.text

    def download(repo_id, name, **_):
        assert repo_id == "someone/cooler"
        (tmp_path / name).write_bytes(files[name])
        return tmp_path / name

    monkeypatch.setattr("hf_optim.cooling.pretrained.hf_hub_download", download)
    monkeypatch.setattr("hf_optim.cooling.simulation.generate_workload", lambda *_, **__: STEADY)
    example = {}
    exec(card.text.split("```python")[1].split("```")[0], example)
    assert same_actions(example["policy"], policy)
