import json
import math
import random
from collections import Counter
from importlib import import_module

import pytest

from hf_optim.tuning import MaxUCB
from tests.processes import ROOT


def play(bandit, reward, pulls):
    picks = []
    for _ in range(pulls):
        picks.append(arm := bandit.ask())
        bandit.tell(arm, reward(arm))
    return picks


def noisy(seed, scale=1.0, shift=0.0):
    rng = random.Random(seed)
    return lambda arm: scale * rng.betavariate(2 + arm, 4) + shift


def test_the_worked_example_of_the_papers_rule():
    bandit = MaxUCB(3, min_trials=1)
    assert play(bandit, [0.9, 0.8, 0.1].__getitem__, 200)[:14] == [0, 1, 2, 0, 1, 0, 1, 0, 2, 0, 0, 1, 0, 0]
    assert (bandit.pulls, bandit.best) == ([189, 8, 3], (0, 0.9))


def test_an_arm_with_two_unlucky_pulls_gets_a_third_by_default():
    def best(**options):
        rewards, bandit = [iter([0.8] * 12), iter([0.1, 0.1, *[0.9] * 10])], MaxUCB(2, **options)
        play(bandit, lambda arm: next(rewards[arm]), 12)
        return bandit.best

    assert (best(), best(min_trials=1)) == ((1, 0.9), (0, 0.8))


@pytest.mark.parametrize("failure", [None, math.nan, -math.inf])
def test_a_failure_counts_as_a_pull_and_leaves_the_scale_alone(failure):
    bandit = MaxUCB(4)
    play(bandit, [0.9, failure, 0.8, 0.1].__getitem__, 200)
    assert bandit.pulls == [186, 3, 8, 3]


@pytest.mark.parametrize("alpha", [0.1, 0.5, 2.0])
def test_a_worse_arm_gets_no_more_pulls_than_its_gap_allows(alpha):
    rewards, bandit = [0.0, 0.5, 0.9, 0.99, 1.0], MaxUCB(5, alpha, min_trials=1)
    play(bandit, rewards.__getitem__, 500)
    for reward, pulls in zip(rewards[:-1], bandit.pulls, strict=False):
        assert pulls <= 1 + alpha * math.log(500) / math.sqrt(0.98 * (1 - reward))


def test_the_units_of_the_reward_do_not_matter():
    assert play(MaxUCB(3), noisy(0), 100) == play(MaxUCB(3), noisy(0, scale=1e-3, shift=-7), 100)


def test_equal_rewards_take_turns_and_no_exploration_is_greedy():
    assert play(MaxUCB(3), lambda arm: 5.0, 9) == [0, 1, 2] * 3
    assert play(MaxUCB(3, alpha=0, min_trials=1), [0.2, 0.21, 0.1].__getitem__, 8) == [0, 1, 2, 1, 1, 1, 1, 1]


def test_burn_in_is_hidden_from_the_index_but_counts_for_the_best():
    bandit = MaxUCB(3, burn_in=2)
    assert play(bandit, [0.0, 0.0, 9.0].__getitem__, 6) == [0, 1, 2, 0, 1, 2]
    assert play(bandit, noisy(1), 50) == play(MaxUCB(3), noisy(1), 50)
    assert bandit.best == (2, 9.0) and sum(bandit.pulls) == 56


def test_exploration_that_shrinks_comes_early_and_ends_greedy():
    rewards = [0.9, 0.89, 0.1].__getitem__
    shrinking, usual = (play(MaxUCB(3, min_trials=1, horizon=horizon), rewards, 100) for horizon in (100, None))
    assert Counter(shrinking[:15])[2] > Counter(usual[:15])[2] and set(shrinking[-30:]) == {0}


@pytest.mark.parametrize("burn_in", [0, 1])
def test_running_trials_count_as_pulls_without_a_reward(burn_in):
    bandit, failing, running = MaxUCB(3, burn_in=burn_in), MaxUCB(3, burn_in=burn_in), []
    for _ in range(9):
        running.append(bandit.ask(running))
    assert running == play(failing, lambda arm: None, 9) == [0, 1, 2] * 3
    assert bandit.pulls == [0, 0, 0]


def test_a_retired_arm_is_not_asked_for():
    bandit = MaxUCB(2)
    bandit.retire(0)
    assert play(bandit, lambda arm: 1.0, 3) == [1, 1, 1]
    bandit.retire(1)
    with pytest.raises(ValueError, match="Every arm is retired"):
        bandit.ask()


def test_a_restored_bandit_goes_on_alike():
    bandit, restored = MaxUCB(3, burn_in=1), MaxUCB(3, burn_in=1)
    play(bandit, noisy(2), 20)
    restored.load_state_dict(json.loads(json.dumps(bandit.state_dict())))
    assert play(restored, noisy(3), 50) == play(bandit, noisy(3), 50) and restored.best == bandit.best


def test_the_state_of_another_bandit_is_refused():
    with pytest.raises(ValueError, match="those options"):
        MaxUCB(4).load_state_dict(MaxUCB(3).state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MaxUCB(0), "n_arms"),
        (lambda: MaxUCB(2, -1), "alpha"),
        (lambda: MaxUCB(2, min_trials=0), "min_trials"),
        (lambda: MaxUCB(5, horizon=4), "too few"),
        (lambda: MaxUCB(2).tell(-1, 0.5), "from 0 to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_replay_counts_and_tests_as_the_paper_does(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    replay = import_module("max_ucb")
    assert [replay.sign_test(24, 0, 6), replay.sign_test(64, 0, 39)] == pytest.approx([0.000715, 0.008805], abs=1e-6)
    # Only one class is any good, and it has as many configurations as a search has trials to spare.
    table = {name: {(c,): floor + c / 100 for c in range(20)} for name, floor in (("a", 0.7), ("b", 0.1))}
    for policy in (replay.max_ucb, replay.combined_tpe):
        assert replay.gaps(policy, [table], 30, repeat=0) == [(0, 0)]
