import json
import shutil

import numpy as np
import pytest
import torch

from hf_optim.tuning import transformer as training
from hf_optim.tuning.curves import Curves
from hf_optim.tuning.freeze_thaw import FreezeThaw
from hf_optim.tuning.transformer import (
    CurveNetwork,
    TransformerSampler,
    _shapes,
    mix_configs,
    mix_tasks,
    mixup,
    on_one_pool,
    synthetic,
)
from tests.formats import FIXTURES

FIXTURE = FIXTURES / "curve_sampler_v1"
TINY = {"hidden_size": 16, "layers": 1, "bins": 16}
POOL = np.linspace(0, 1, 12)[:, None]


def slope(direction, steps=3):
    return Curves(POOL, 0.5 + 0.8 * direction * (POOL - 0.5) * np.linspace(0.6, 1, steps), 0.5)


def begun(task, rows):
    scores = np.full_like(task.scores, np.nan)
    scores[rows, 0] = task.scores[rows, 0]
    return Curves(task.configs, scores, task.initial_score), np.array(rows, dtype=int)


def samples(sampler):
    return sampler.forecast(*begun(slope(1), [0, 5])).sample(np.arange(12), 20, np.random.default_rng(0))


def test_a_prediction_ignores_the_order_of_the_context_and_the_other_queries():
    torch.manual_seed(0)
    network = CurveNetwork(2, 16, 2, 4, 10)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    cells, scores, queries, order = torch.rand(7, 3), torch.rand(7), torch.rand(5, 3), torch.randperm(7)
    logits = network(queries, network.encode(cells, scores, 0.2))
    torch.testing.assert_close(network(queries[2:3], network.encode(cells[order], scores[order], 0.2)), logits[2:3])
    for other in (network.encode(cells, scores[order], 0.2), network.encode(cells, scores, 0.9)):
        assert not torch.allclose(network(queries, other), logits, atol=1e-3)


def test_mixup_has_the_worked_values():
    first, second = Curves([[0], [1]], [[0.0, 0.4], [0.8, 0.8]], 0.0), Curves([[0], [1]], [[0.4, 0.8], [0, 0.4]], 0.4)
    task = mix_tasks(first, second, 0.75)
    np.testing.assert_allclose(task.scores, [[0.1, 0.5], [0.6, 0.7]])
    assert task.initial_score == pytest.approx(0.1)
    mixed = mix_configs(task, np.array([1, 0]), np.array([0.5, 0.8]))
    np.testing.assert_allclose(mixed.configs, [[0.5], [0.8]])
    np.testing.assert_allclose(mixed.scores, [[0.35, 0.6], [0.5, 0.66]])


@pytest.mark.parametrize("seed", range(5))
def test_mixup_stays_between_its_parents(seed):
    # The parents are linear in the configuration, so a child is too, with one slope between theirs.
    child = mixup([slope(0.2), slope(1)], np.random.default_rng(seed))
    direction = (child.scores[:, -1] - 0.5) / (0.8 * (child.configs[:, 0] - 0.5))
    assert np.ptp(direction) < 1e-9
    assert 0.2 - 1e-9 < direction[0] < 1 + 1e-9


def test_partial_studies_of_different_pools_become_whole_tables_of_one():
    tables = on_one_pool((begun(slope(1), [0, 11])[0], Curves([[0.25], [0.75]], [[0.3] * 6, [0.6] * 6])))
    assert [table.scores.shape for table in tables] == [(14, 6)] * 2
    assert all(np.isfinite(table.scores).all() for table in tables)
    assert tables[1].scores[tables[1].configs[:, 0] == 0.75].tolist() == [[0.6] * 6]


def test_the_synthetic_shapes_fall_from_one_to_the_inverse_strength():
    shapes = _shapes(np.tile(np.linspace(0, 1, 9), (4, 1, 1)), np.full((4, 1, 1), 20.0), np.full((4, 1, 1), 0.3))
    np.testing.assert_allclose(shapes[:, 0, [0, -1]], [[1, 0.05]] * 4)
    assert (np.diff(shapes) < 0).all()


def test_synthetic_curves_are_finite_and_alike_for_neighbours():
    tasks = [synthetic(1, np.random.default_rng(seed)) for seed in range(30)]
    assert all(np.isfinite(task.scores).all() for task in tasks)
    near = np.mean([np.abs(np.diff(task.scores[task.configs[:, 0].argsort(), -1])).mean() for task in tasks])
    assert near < np.mean([np.abs(np.diff(task.scores[:, -1])).mean() for task in tasks]) / 2


def test_a_fitted_sampler_reads_the_kind_of_task_from_its_context(monkeypatch):
    monkeypatch.setattr(training, "QUERIES", 32)
    sampler = TransformerSampler.fit([slope(1), slope(-1)], max_steps=400, learning_rate=1e-2, **TINY)
    for direction, best in ((1, {9, 10, 11}), (-1, {0, 1, 2})):
        task, search = slope(direction), FreezeThaw(POOL, 3, 10, sampler=sampler, initial_score=0.5)
        for index in (1, 3, 8, 10):
            search.tell(index, task.scores[index, 0])
        assert search.ask() in best


def test_samples_are_means_of_five_draws_from_the_predicted_distribution():
    forecast = TransformerSampler.from_pretrained(FIXTURE).forecast(*begun(slope(1), [0, 5]))
    chances, centres = forecast._probabilities(np.array([7, 2]), np.arange(3)).numpy(), forecast._centres.numpy()
    mean, variance = chances @ centres, chances @ centres**2 - (chances @ centres) ** 2
    curves = forecast.sample(np.array([7, 2]), 20_000, np.random.default_rng(0))
    np.testing.assert_allclose(curves.mean(-1), mean, atol=0.005)
    np.testing.assert_allclose(curves.var(-1), variance / 5, rtol=0.1)
    np.testing.assert_allclose(forecast.moments()[0][[7, 2], -1], mean[:, -1], atol=1e-5)


def test_an_interrupted_fit_resumes_exactly_and_leaves_the_global_generator_alone(tmp_path, monkeypatch):
    options, state = {"dimensions": 1, "max_steps": 6, **TINY}, torch.get_rng_state()
    whole = TransformerSampler.fit(**options)
    assert torch.equal(torch.get_rng_state(), state)
    episode, calls = training.episode, []

    def interrupting(*args):
        calls.append(args)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return episode(*args)

    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(training, "episode", interrupting)
    with pytest.raises(KeyboardInterrupt):
        TransformerSampler.fit(checkpoint_path=tmp_path / "fit", **options)
    resumed = TransformerSampler.fit(checkpoint_path=tmp_path / "fit", **options)
    assert len(calls) == 13
    torch.testing.assert_close(resumed._network.state_dict(), whole._network.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="other studies or settings"):
        TransformerSampler.fit([slope(1)], checkpoint_path=tmp_path / "fit", **options)

    whole.save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(samples(TransformerSampler.from_pretrained(tmp_path / "saved")), samples(whole))


def test_bad_folders_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no curve_sampler"):
        TransformerSampler.from_pretrained(tmp_path)
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    (folder / "curve_sampler.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="damaged"):
        TransformerSampler.from_pretrained(folder)
    (folder / "curve_sampler.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="Upgrade hf_optim"):
        TransformerSampler.from_pretrained(folder)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="give `dimensions`"):
        TransformerSampler.fit()
    with pytest.raises(ValueError, match="multiple of 4"):
        TransformerSampler.fit(dimensions=1, hidden_size=10)
    with pytest.raises(ValueError, match="fitted to 1 columns"):
        FreezeThaw([[0.5, 0.5]], 2, 5, sampler=TransformerSampler.from_pretrained(FIXTURE)).ask()
