"""The agents, the reward, the schedules, the optimizer, the metrics and the augmentations, without a Trainer."""

import copy
import json
import math
import random

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score, log_loss
from torch.testing import assert_close

from hf_optim.trainers.mat_agent.bandit import Agents, Measurement, Rates, RunState, Weights, reward
from hf_optim.trainers.mat_agent.choices import OFFERED, SCHEDULES, SwitchingOptimizer, build_augmentations, rate_factor
from hf_optim.trainers.mat_agent.multilabel import cross_entropy, jackknife_map, measure, paired_lead, rare_labels

OPTIONS = {"first": "abc", "second": "xyz"}


def play(agents, rewards):
    choices = []
    for earned in rewards:
        choices.append(agents.ask())
        agents.tell(earned)
    return choices


def noise(count):
    return np.random.default_rng(0).normal(size=count).tolist()


def test_the_agents_follow_their_formulas_and_credit_only_their_own_choice():
    agents, slow = Agents(OPTIONS, Rates(epsilon=0), seed=3), None
    values, counts = ({agent: np.zeros(3) for agent in OPTIONS} for _ in range(2))
    for turn, earned in enumerate(noise(40)):
        choice, slow = agents.ask(), earned if slow is None else slow
        for agent, names in OPTIONS.items():
            q, n, chosen = values[agent], counts[agent], names.index(choice[agent])
            assert n[chosen] == 0 if turn < 3 else chosen == np.argmax(q + 0.5 * np.sqrt(np.log(1 + n.sum()) / n))
            q[chosen] += 0.3 * (earned - slow - q[chosen])
            n *= 0.95
            n[chosen] += 1
        slow += 0.1 * (earned - slow)
        agents.tell(earned)
        for agent, arms in agents.arms.items():
            assert [arm.value for arm in arms.values()] == pytest.approx(values[agent])


def test_a_seed_fixes_the_choices_and_each_agent_has_its_own_order():
    runs = [play(Agents({"one": "abcdef", "two": "abcdef"}, Rates(), seed), noise(6)) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]
    assert any(choice["one"] != choice["two"] for choice in runs[0])


def test_epsilon_is_the_share_of_random_choices():
    agents, misses = Agents({"only": "ab"}, Rates(epsilon=0.4, ucb_weight=0, slow_rate=0.01)), 0
    for _ in range(2000):
        is_miss = agents.ask()["only"] == "b"
        misses += is_miss
        agents.tell(-float(is_miss))
    assert misses / 2000 == pytest.approx(0.2, abs=0.03)


def test_adding_a_constant_to_the_rewards_changes_no_choice():
    plain, shifted = (play(Agents(OPTIONS, Rates()), [r + shift for r in noise(200)]) for shift in (0, 7.5))
    assert plain == shifted


def test_a_change_of_the_best_option_is_followed_sooner_than_by_sample_means():
    hits = {"ours": 0, "means": 0}
    for seed in range(20):
        generator, agents, seen = random.Random(seed), Agents({"only": "abc"}, Rates(), seed), {n: [] for n in "abc"}
        for turn in range(100):
            greedy = max(seen, key=lambda name: sum(seen[name]) / len(seen[name]) if seen[name] else math.inf)
            picks = {
                "ours": agents.ask()["only"],
                "means": generator.choice("abc") if generator.random() < 0.1 else greedy,
            }
            best = "a" if turn < 50 else "b"
            earned = {who: (pick == best) + generator.gauss(0, 0.3) for who, pick in picks.items()}
            agents.tell(earned["ours"])
            seen[picks["means"]].append(earned["means"])
            for who, pick in picks.items():
                hits[who] += 50 <= turn < 75 and pick == best
    assert hits["ours"] > 250 > 2 * hits["means"]  # of 500


def test_stored_agents_go_on_with_the_same_choices_and_refuse_a_nan():
    agents = Agents(OPTIONS, Rates(epsilon=0.5))
    play(agents, noise(7))
    with pytest.raises(ValueError, match="finite"):
        agents.tell(math.nan)
    restored = Agents.from_state_dict(json.loads(json.dumps(agents.state_dict())))
    assert play(restored, noise(30)) == play(agents, noise(30))


def test_a_damaged_state_is_refused(tmp_path):
    (tmp_path / "mat_agent.json").write_text('{"format_version": 1}')
    with pytest.raises(ValueError, match="damaged"):
        RunState.load(tmp_path)


def test_the_reward_of_a_worked_example_ignores_the_scale_of_the_losses():
    before, after = Measurement(0.50, 0.20, 0.4), Measurement(0.51, 0.18, 0.3)
    expected = math.tanh(1) + 0.5 * math.tanh(-2) + 1 / (1 + 0.5**2) + 0.8 * 0.25 - 0.2 * 0.1
    for losses in ([1, 3], [0.01, 0.03]):
        assert reward(before, after, losses, 0.1, Weights()) == pytest.approx(expected)
    assert reward(before, before._replace(loss=9), [0, 0], 0, Weights()) == pytest.approx(1 - 0.8)
    for diverged, losses in ((after, [1, math.inf]), (after._replace(map=math.nan), [1])):
        assert reward(before, diverged, losses, 0.1, Weights()) == pytest.approx(-0.2 * 1.1)


def test_schedules_at_some_points():
    factors = {name: [rate_factor(name, step, 100) for step in (0, 30, 65, 90)] for name in SCHEDULES}
    assert factors["step"] == [1, 0.5, 0.25, 0.125] and factors["multi_step"] == pytest.approx([1, 1, 0.1, 0.01])
    assert factors["one_cycle"][:3] == pytest.approx([0.04, 1, 0.5]) and factors["warmup"] == [0.01, 1, 1, 1]
    assert [rate_factor("linear", step, 30, warmup_steps=10) for step in (5, 10, 20)] == [0.5, 1, 0.5]


def test_a_switched_out_optimizer_keeps_its_state_and_the_adams_share_theirs():
    ours, theirs = (torch.ones(3, 2, requires_grad=True) for _ in range(2))
    rates = {"adam": 0.1, "sgd": 0.1, "adamw": 0.1}
    switching = SwitchingOptimizer([ours], rates)
    adam, sgd = torch.optim.Adam([theirs], 0.1), torch.optim.SGD([theirs], 0.1, momentum=0.9)
    for turn, name in enumerate(["adamw", "sgd", "adam", "sgd", "adamw", "adam"]):
        if turn == 3:
            state, switching = copy.deepcopy(switching.state_dict()), SwitchingOptimizer([ours], rates)
            switching.load_state_dict(state)
        ours.grad = theirs.grad = torch.randn(3, 2)
        switching.active = name
        switching.step()
        (sgd if name == "sgd" else adam).step()
        assert torch.equal(ours, theirs)


def test_lars_moves_a_matrix_by_a_share_of_its_norm():
    matrix, bias = torch.tensor([[3.0, 4.0]], requires_grad=True), torch.ones(1, requires_grad=True)
    matrix.grad, bias.grad = torch.tensor([[0.0, 700.0]]), torch.ones(1)
    SwitchingOptimizer([matrix, bias], {"lars": 2.0}).step()
    assert_close((matrix, bias), (torch.tensor([[3.0, 4 - 2 * 0.01 * 5]]), torch.tensor([-1.0])))


def test_metrics_match_scikit_learn_and_leave_out_a_label_without_positives():
    generator = np.random.default_rng(0)
    labels = (generator.random((60, 4)) < [0.5, 0.3, 0.1, 0]).astype(float)
    logits = (labels + generator.normal(size=labels.shape) - 4).round(1)  # with ties, and all below 0
    rare = rare_labels(labels.sum(0))
    metrics, thresholds = measure(logits, labels, rare)
    assert rare.tolist() == [False, False, True, False]
    assert metrics["map"] == pytest.approx(average_precision_score(labels[:, :3], logits[:, :3]))
    assert metrics["rare_map"] == pytest.approx(average_precision_score(labels[:, 2], logits[:, 2]))
    best = max(f1_score(labels[:, 2], logits[:, 2] >= cut) for cut in set(logits[:, 2]))
    assert metrics["rare_f1"] == pytest.approx(best) and best > 0
    assert measure(logits, labels, rare, thresholds + 99)[0]["rare_f1"] == 0
    assert cross_entropy(logits, labels) == pytest.approx(log_loss(labels.ravel(), 1 / (1 + np.exp(-logits.ravel()))))


def test_the_paired_lead_and_its_error_are_the_jackknife_of_scikit_learns_map():
    generator = np.random.default_rng(0)
    labels = (generator.random((45, 2)) < [0.5, 0.2]).astype(float)
    first, second = ((strength * labels + generator.normal(size=labels.shape)).round(1) for strength in (2, 1))

    def lead(rows):
        return average_precision_score(labels[rows], first[rows]) - average_precision_score(labels[rows], second[rows])

    without = np.array([lead(np.arange(45) % 20 != group) for group in range(20)])
    error = math.sqrt(19 / 20 * ((without - without.mean()) ** 2).sum())
    found = paired_lead(jackknife_map(first, labels), jackknife_map(second, labels))
    assert found == pytest.approx((lead(slice(None)), error))
    # A label with one positive row is left out of the sample that lacks it.
    assert jackknife_map(np.eye(3), np.eye(3)).tolist() == [1.0] * 4


@pytest.mark.parametrize(
    ("kind", "shape"), [("images", (6, 3, 12, 12)), ("images", (6, 1, 8, 12)), ("features", (6, 40))]
)
def test_augmentations_change_the_inputs_and_keep_their_form(kind, shape):
    torch.manual_seed(0)
    inputs, targets = 4 * torch.rand(shape) - 2, torch.eye(6)
    for name, augment in build_augmentations(None, kind).items():
        outcomes = [augment(inputs, targets) for _ in range(4)]
        assert any(not torch.allclose(new, inputs, atol=1e-4) for new, _ in outcomes) == (name != "none"), name
        for new, mixed in outcomes:
            assert new.shape == shape and not new.requires_grad and (name == "noise" or new.abs().max() < 2.001)
            assert "mix" in name or torch.equal(mixed, targets)
        assert augment(inputs[:1].bfloat16(), targets[:1])[0].isfinite().all(), name
    assert name == OFFERED[kind][-1]


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_targets_mix_as_the_pixels_do(name):
    torch.manual_seed(0)
    images = torch.eye(5)[:, :, None, None].expand(5, 5, 9, 9)  # each is 1 in a channel of its own
    mixed, targets = build_augmentations([name], "images")[name](images, torch.eye(5))
    assert_close(targets, mixed.mean((2, 3)))
    assert not torch.equal(targets, torch.eye(5))
