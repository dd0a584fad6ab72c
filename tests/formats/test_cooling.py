"""Cooling controllers of an earlier release."""

import numpy as np

from hf_optim.cooling import Layout, Policy, TreePolicy
from tests.formats import FIXTURES, runs

OBSERVATION = np.random.default_rng(0).uniform(10, 60, Layout(2, 1).observation_size).astype(np.float32)
ACTION = [0.00253, -0.04717, -0.80121, 0.04799]


def test_a_policy_acts_as_it_did():
    policy = Policy.from_pretrained(FIXTURES / "cooling_policy_v1")
    np.testing.assert_allclose(policy.act(OBSERVATION)[[0, 1, 2, -1]], ACTION, atol=1e-5)


def test_a_finished_training_is_not_repeated(monkeypatch):
    monkeypatch.delattr("hf_optim.cooling.ppo.Learner.take_turn")
    runs.restore("cooling_training_v1", "out")
    np.testing.assert_allclose(runs.cooling_training().act(OBSERVATION)[[0, 1, 2, -1]], ACTION, atol=1e-5)


def test_trees_keep_their_rules_and_their_fidelity():
    trees = TreePolicy.from_pretrained(FIXTURES / "cooling_trees_v1")
    assert "if the cabinet's hottest group is at most 45 °C: 32 °C" in trees.rules()
    assert "if the wet bulb is at most 10 °C: 9 K" in trees.rules()
    assert (trees.fidelity.r2["valves"], trees.fidelity.teacher.power) == (0.8, 30)
