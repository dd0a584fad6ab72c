import math
from functools import partial
from itertools import count

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from hf_optim.solvers import hebbian
from hf_optim.solvers.hebbian import corner_distance

RATES = np.array([10, 7.5, 5])
SHARES = RATES / RATES.sum()
GAMMA = np.array([[1, 0, 0], [0, 1, 0.9], [0, 0.9, 1]])


def gradient(p):
    return (hebbian.loss(p + 1e-6 * np.eye(3)) - hebbian.loss(p - 1e-6 * np.eye(3))) / 2e-6


@pytest.fixture(scope="module")
def default_runs():
    return hebbian.learn(RATES, runs=1000)


def test_the_flow_descends_the_loss_as_in_a_worked_example():
    p = np.array([0.5, 0.3, 0.2])
    assert_allclose(gradient(p), [-0.060, 0.024, 0.036], atol=1e-9)
    assert_allclose((hebbian.flow(p, [1e-6])[0] - p) / 1e-6, -gradient(p), atol=1e-7)


def test_uniform_subsets_are_critical_and_only_the_corners_are_minima():
    critical = np.array([[0, 1, 0], [0.5, 0, 0.5], [1 / 3, 1 / 3, 1 / 3]])
    assert_allclose([gradient(p) for p in critical], 0, atol=1e-9)
    assert hebbian.loss(critical[0]) == pytest.approx(-1 / 12)
    assert hebbian.loss(np.random.default_rng(0).dirichlet([0.3] * 3, 1000)).min() > -1 / 12
    assert (hebbian.loss(critical[1:] + np.array([0.01, 0, -0.01])) < hebbian.loss(critical[1:])).all()


@pytest.mark.parametrize("mirror", [False, True])
def test_weights_and_probabilities_take_the_same_path_under_the_same_draws(mirror, monkeypatch):
    signals = []
    draw = hebbian.draw_signal
    monkeypatch.setattr(hebbian, "draw_signal", lambda *a: signals.append(draw(*a)) or signals[-1])
    result = hebbian.learn(RATES, init=[1, 2, 3], step_size=0.1, mirror=mirror, runs=4, max_steps=50)
    w = np.tile([1.0, 2, 3], (4, 1))
    p = RATES * w / (RATES @ w[0])
    for signal, recorded in zip(signals, result.history["probabilities"][1:], strict=True):
        w *= np.exp(0.1 * signal.T) if mirror else 1 + 0.1 * signal.T
        p = hebbian.simplex_step(p, signal.T, step_size=0.1, mirror=mirror)
        assert_allclose(recorded, p)
    assert_allclose(result.weights, w / w.sum(1, keepdims=True))
    assert_allclose(result.value, hebbian.loss(p))


def test_triggers_are_one_hot_and_the_noise_is_uniform():
    rng, drive = np.random.default_rng(0), np.repeat([[0.0], [3], [0], [1], [0]], 20_000, axis=1)
    spikes = hebbian.draw_signal(rng, drive, 0)
    assert (spikes.sum(0) == 1).all() and not spikes[::2].any()
    assert spikes[1].mean() == pytest.approx(0.75, abs=0.01)
    noise = hebbian.draw_signal(rng, drive, 0.5)[::2]
    assert_allclose(np.quantile(noise, [0, 0.25, 0.5, 1]), [-0.5, -0.25, 0, 0.5], atol=0.01)


@pytest.mark.parametrize("correlation", [None, GAMMA])
def test_the_mean_step_follows_the_flow(correlation):
    p = np.array([0.5, 0.3, 0.2])
    moved = hebbian.learn(p, step_size=1e-3, correlation=correlation, runs=100_000, max_steps=1).probabilities
    fitness = p if correlation is None else correlation @ p
    expected = p * (fitness - p @ fitness)
    assert_allclose((moved.mean(0) - p) / 1e-3, expected, atol=0.003)
    assert_allclose((hebbian.flow(p, [1e-4], correlation=correlation)[0] - p) / 1e-4, expected, atol=1e-5)


def test_rescaling_changes_nothing_and_a_zero_weight_stays_zero():
    init = np.array([0.0, 1, 2])
    first = hebbian.learn(RATES, init=init, runs=5, max_steps=200)
    assert_allclose(hebbian.learn(RATES / 7, init=init * 1e9, runs=5, max_steps=200).weights, first.weights)
    assert not first.weights[:, 0].any()
    assert_array_equal(init, [0, 1, 2])


def test_the_flow_of_two_inputs_has_its_closed_form():
    times, starts = np.array([0, 1, 3, 20]), np.array([0.6, 0.9])
    found = hebbian.flow(np.stack([starts, 1 - starts], 1), times)[..., 0]
    assert_allclose(found, 0.5 + 0.5 / np.sqrt(1 + ((2 * starts - 1) ** -2 - 1) * np.exp(-times[:, None])), atol=1e-8)
    assert found[2, 0] == pytest.approx(0.837492, abs=1e-6)
    assert hebbian.flow([0, 0.4, 0.6], [0, 2000])[1].tolist() == [0, 0, 1]


def test_the_flow_obeys_its_bound():
    times = np.linspace(0, 30, 31)
    for start in np.random.default_rng(0).dirichlet(np.ones(4), 5):
        assert (corner_distance(hebbian.flow(start, times)) <= hebbian.flow_bound(start, times) + 1e-12).all()


def test_the_bounds_match_worked_examples():
    start = [0.25, 0.75]  # Δ = ½ and d = 2
    assert hebbian.learning_bound(start, 1600, step_size=0.01) == pytest.approx(0.5 * math.exp(-1.25))
    assert hebbian.flow_bound(start, 8) == pytest.approx(0.5 * math.exp(-3))


@pytest.mark.parametrize(("step_size", "steps", "low", "high"), [(0.1, 300, 0.67, 0.77), (0.001, 15_000, 0.999, 1)])
def test_the_fastest_input_wins_more_often_at_smaller_steps(step_size, steps, low, high):
    result = hebbian.learn(RATES, step_size=step_size, max_steps=steps, runs=1000 if steps < 1000 else 100)
    assert low <= np.mean(result.winner == 0) <= high


def test_convergence_is_exponential_and_within_the_theorem(default_runs):
    has_won, steps = default_runs.winner == 0, default_runs.history["step"]
    assert has_won.mean() == pytest.approx(0.98, abs=0.015)
    distances = corner_distance(default_runs.history["probabilities"])
    median = np.median(distances, axis=1) / 2
    assert 3e-8 < median[-1] < 3e-7
    assert math.log(median[steps == 1500][0] / median[-1]) / 500 == pytest.approx(0.01, rel=0.03)
    assert ((distances * has_won).mean(1) <= hebbian.learning_bound(SHARES, steps, step_size=0.01)).all()


def test_the_start_and_correlation_can_beat_the_rate():
    assert (hebbian.learn(RATES, init=[1, 1, 6], runs=20, max_steps=500).winner == 2).all()
    assert (hebbian.learn([4, 3.5, 3], correlation=GAMMA, runs=20, max_steps=1000).winner != 0).all()


def test_changing_rates_follow_the_flow_and_come_too_late_for_a_trained_neuron():
    times = 0.002 * np.arange(1000)
    stream = RATES * np.exp(np.outer(times, [0, 0, 0.8]))
    drive = stream[-1] * hebbian.learn(stream, step_size=0.002, runs=200).weights
    expected = hebbian.flow(SHARES, [2], drift=lambda time: [0, 0, 0.8])[0]
    assert_allclose((drive / drive.sum(1, keepdims=True)).mean(0), expected, atol=0.01)
    for early, winner in [(10, 1), (600, 0)]:
        result = hebbian.learn([[4, 1]] * early + [[1, 4]] * 600, step_size=0.02, runs=20)
        assert (result.winner == winner).all()


def test_a_stream_of_events_is_counted_and_a_long_loser_can_still_fire():
    events = np.eye(2)[[0] * 1500 + [1]]
    result = hebbian.learn(events, step_size=0.9, noise=0)
    assert result.winner.tolist() == [0] and 0 < result.weights[0, 1] < 1e-100
    assert_allclose(hebbian.learn(events[-4:], step_size=0.5, noise=0).weights, [[9 / 13, 4 / 13]])


def test_the_spiking_neuron_matches_a_plain_simulation():
    rng, weights, expected = np.random.default_rng(0), np.array([0.2, 0.3, 0.5]), []
    for _ in range(3000):
        time, potential, spikes = 0, 0, []
        while potential < 1:
            pauses = rng.exponential(1 / RATES)
            pause, source = pauses.min(), pauses.argmin()
            time, potential = time + pause, potential * math.exp(-pause) + weights[source]
            spikes.append((source, time))
        expected.append([sum(math.exp(at - time) - math.exp(-at) for j, at in spikes if j == i) for i in range(3)])
    found = hebbian.signal_of_next_spike(rng, RATES, np.repeat(weights[:, None], 20_000, axis=1), 1.0)
    assert_allclose(found.mean(1), np.mean(expected, 0), atol=0.008)
    assert_allclose(np.cov(found), np.cov(np.transpose(expected)), atol=0.002)


def test_spikes_teach_the_fastest_input():
    result = hebbian.learn_from_spikes([3, 1], step_size=0.1, runs=50, max_steps=300)
    assert np.mean(result.weights[:, 0] > 0.9) > 0.9


def test_the_joint_step_matches_the_algorithm_written_out():
    rng = np.random.default_rng(0)
    weights, changes = rng.random((3, 4, 5)) ** 4, rng.normal(0, 0.05, (3, 4, 5))
    found = hebbian.joint_step(weights, changes)
    assert not found.all()
    for run in range(5):
        w = weights[..., run]
        for j, change in enumerate(changes[..., run]):
            for i in range(j):
                change = change - change @ w[i] / (w[i] @ w[i]) * w[i]
            expected = np.maximum(w[j] + change, 0)
            assert_allclose(found[j, :, run], expected / expected.sum())


def test_joint_outputs_mostly_find_the_order():
    result = hebbian.rank(RATES, method="joint", runs=50, progress=False)
    assert result.steps == 40_000
    assert 0.62 <= (result.order == [0, 1, 2]).all(1).mean() <= 0.94
    assert_allclose(result.value, np.square(result.probabilities - np.eye(3)).sum((1, 2)) / 2)


def test_sequential_outputs_never_share_an_input():
    result = hebbian.rank([5, 10, 1, 7.5], outputs=3, runs=50, max_steps=3000)
    assert (result.order == [1, 3, 0]).all(1).mean() > 0.85
    assert np.median(result.value) < 1e-3 < result.history["value"][0].min()
    wild = hebbian.rank([1, 1, 1, 1], step_size=[0.4, 0.3, 0.2, 0.1], runs=50, max_steps=7)
    assert (np.sort(wild.order) == np.arange(4)).all()


def test_sequential_outputs_go_by_probability_and_not_by_weight():
    assert (hebbian.rank([1, 3, 2], runs=50, max_steps=3).order == [1, 2, 0]).all()


@pytest.mark.parametrize("solver", [hebbian.learn, hebbian.learn_from_spikes, hebbian.rank])
def test_seeds_and_budgets(solver):
    run = partial(solver, RATES, runs=2, max_steps=9)
    assert_array_equal(run().weights, run().weights)
    assert not np.array_equal(run().weights, run(seed=1).weights)
    assert (run().stop_reason, run().history["step"].tolist()) == ("max_steps", list(range(10)))
    cut = run(max_steps=10**9, max_seconds=1e-9)
    assert (cut.stop_reason, cut.history["step"].tolist()) == ("max_seconds", [0, 1])


def test_the_plots_show_the_runs(default_runs):
    left, right = Figure().subplots(1, 2)
    assert len(hebbian.plot_simplex(default_runs, ax=left).lines) == 30
    median = default_runs.plot(ax=right).lines[0].get_ydata()
    assert median[0] == pytest.approx(2 * (1 - SHARES[0])) and median[-1] < 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hebbian.learn([1, -1]), r"`rates` is negative at \[1\]"),
        (lambda: hebbian.learn([1, np.nan]), "not finite"),
        (lambda: hebbian.learn(3), "a number for each input"),
        (lambda: hebbian.learn([[1, 0], [0, 0]]), r"all zero at \[1\]"),
        (lambda: hebbian.learn(np.ones((2, 2, 2))), r"\(steps, d\)"),
        (lambda: hebbian.learn(np.ones((2, 2)), max_steps=3), "only 2 rows"),
        (lambda: hebbian.learn(RATES, init=[1, 1]), r"`init` must have the shape \(3\)"),
        (lambda: hebbian.learn([[1, 1], [0, 1]], init=[1, 0]), "active at step 2"),
        (lambda: hebbian.learn(RATES, step_size=0.5), "below 1 /"),
        (lambda: hebbian.learn(RATES, runs=10**6), "limit is 2,000,000"),
        (lambda: hebbian.learn(RATES, correlation=np.triu(GAMMA)), "symmetric"),
        (lambda: hebbian.learn_from_spikes(RATES, threshold=100), "Lower the threshold"),
        (lambda: hebbian.learn_from_spikes(RATES, step_size=50, runs=9), "Lower `step_size`"),
        (lambda: hebbian.rank([1, 0]), "silent"),
        (lambda: hebbian.rank(RATES, outputs=4), "only 3 inputs"),
        (lambda: hebbian.rank(RATES, max_steps=2), "needs a step"),
        (lambda: hebbian.rank(RATES, step_size=[0.1, 0.1]), "shape"),
        (lambda: hebbian.flow(RATES, [1]), "sum to 1"),
        (lambda: hebbian.flow(SHARES, [1, 0]), "must rise"),
        (lambda: hebbian.simplex_step(SHARES, [-2, 0, 0], step_size=0.5), "must be positive"),
        (lambda: hebbian.flow(SHARES, [1], drift=[1, 0, 0]), "function of the time"),
        (lambda: hebbian.flow_bound(SHARES, [1, -1]), "`times` must be at least 0"),
        (lambda: hebbian.learning_bound(SHARES, -1, step_size=0.1), "`steps` must be at least 0"),
        (lambda: hebbian.plot_simplex(hebbian.rank(RATES, max_steps=3)), "must come from `learn`"),
        (lambda: hebbian.flow_bound([0.5, 0.5], 1), "share the lead"),
        (lambda: hebbian.plot_simplex(hebbian.learn([1, 2], max_steps=1)), "3 inputs"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_time_budget_is_shared_among_the_outputs(monkeypatch):
    monkeypatch.setattr("hf_optim.solvers.common.clock", partial(next, count()))
    result = hebbian.rank([1, 100, 10], max_steps=10**7, max_seconds=600)
    assert result.stop_reason == "max_seconds" and result.order.tolist() == [[1, 2, 0]]
