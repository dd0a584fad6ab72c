import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

from hf_optim.tuning.curves import Curves, resample
from hf_optim.tuning.freeze_thaw import FreezeThaw
from hf_optim.tuning.gaussian_process import (
    JITTER,
    Cells,
    Evidence,
    GaussianProcessSampler,
    Kernel,
    Posterior,
    Prior,
    Squash,
    _prepare,
    complete,
    fit_kernel,
    time_kernels,
)

NO_SQUASH = Squash(0.0, 1.0)


def hill(configs, segments, height=0.5):
    return 0.2 + height * np.exp(-20 * (configs[:, :1] - 0.7) ** 2) * np.sqrt(np.arange(1, segments + 1) / segments)


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    prior = Prior(np.full((5, 4), 0.5), rng.uniform(0.2, 0.5, (5, 4)), rng.normal(0, 0.02, (5, 4, 2)))
    cells = Cells(np.array([3, 0, 3, 1, 3, 0]), np.array([0, 0, 1, 0, 2, 1]), rng.normal(0.5, 0.02, 6))
    return rng.random((5, 2)), prior, cells, rng.normal(0, 0.5, 17)


def dense_covariance(configs, prior, kernel):
    count, segments = prior.mean.shape
    distance = np.sqrt(3) * np.linalg.norm((configs[:, None] - configs) / kernel.lengths, axis=-1)
    scopes = np.ones((count, count)), (1 + distance) * np.exp(-distance), np.eye(count)
    curves = kernel.noise * np.eye(count * segments)
    for scope, variances in zip(scopes, kernel.variances, strict=True):
        curves += sum(v * np.kron(scope, shape) for v, shape in zip(variances, time_kernels(segments), strict=True))
    features = prior.features.reshape(count * segments, -1)
    return np.outer(prior.spread, prior.spread) * curves + kernel.feature_variance * features @ features.T


def test_the_posterior_matches_the_textbook_formula(problem):
    configs, prior, cells, point = problem
    full, seen = dense_covariance(configs, prior, Kernel.at(point)), cells.rows * 4 + cells.segments
    gain = full[:, seen] @ np.linalg.inv(full[np.ix_(seen, seen)] + JITTER * np.eye(6))
    mean = (0.5 + gain @ (cells.values - 0.5)).reshape(5, 4)
    blocks = (full - gain @ full[seen]).reshape(5, 4, 5, 4)[range(5), :, range(5)]

    posterior = Posterior(configs, prior, cells, Kernel.at(point), NO_SQUASH)
    ahead = ~np.isin(np.arange(20), seen).reshape(5, 4)
    pairs = ahead[:, :, None] & ahead[:, None]
    np.testing.assert_allclose(posterior.mean[ahead], mean[ahead], atol=1e-10)
    np.testing.assert_allclose(posterior.covariance(np.arange(5))[pairs], blocks[pairs], atol=1e-10)
    assert posterior.moments()[1][1, -1] == pytest.approx(np.sqrt(blocks[1, -1, -1]))
    tried, untried = posterior.sample(np.array([1, 2]), 40_000, np.random.default_rng(0))
    np.testing.assert_allclose(tried.mean(1)[1:], mean[1, 1:], atol=1e-3)
    np.testing.assert_allclose(np.cov(tried)[1:, 1:], blocks[1, 1:, 1:], rtol=0.05)
    assert untried[-1].std() == pytest.approx(posterior.moments()[1][2, -1], rel=0.02)


def test_the_likelihood_matches_scipy_and_its_gradient_finite_differences(problem):
    configs, prior, cells, point = problem
    seen = cells.rows * 4 + cells.segments
    covariance = dense_covariance(configs, prior, Kernel.at(point))[np.ix_(seen, seen)] + JITTER * np.eye(6)
    expected = -multivariate_normal(np.full(6, 0.5), covariance).logpdf(cells.values) - 3 * np.log(2 * np.pi)
    loss = Evidence(configs, prior, cells).loss
    assert loss(point)[0] == pytest.approx(expected + point @ point / 2)
    np.testing.assert_allclose(loss(point)[1], approx_fprime(point, lambda at: loss(at)[0], 1e-6), atol=1e-4)


def test_fitting_finds_which_hyperparameter_matters():
    configs = np.random.default_rng(0).random((30, 3))
    prior = Prior(np.full((30, 2), 0.3), np.ones((30, 2)), np.zeros((30, 2, 0)))
    lengths = fit_kernel(configs, prior, Cells(*np.divmod(np.arange(60), 2), hill(configs, 2).ravel())).lengths
    assert 5 * lengths[0] < lengths[1:].min()


def test_squashing_is_undone_and_spares_high_scores():
    squash, scores = Squash(0.4, 0.03), np.linspace(0, 1, 11)
    np.testing.assert_allclose(squash.undo(squash(scores)), scores, atol=1e-12)
    np.testing.assert_array_equal(squash(scores)[5:], scores[5:])


def test_untried_configurations_keep_a_chance_after_many_that_learnt_nothing():
    scores = np.full((40, 5), np.nan)
    scores[:30, :2] = 0.37
    scores[0, :2] = 0
    curves = Curves(np.random.default_rng(0).random((40, 4)), scores)
    forecast = GaussianProcessSampler().forecast(curves, np.arange(30).repeat(2))
    tried, untried = (forecast.sample(np.array([29, 39]), 4000, np.random.default_rng(0))[:, -1] > 0.55).mean(1)
    assert tried < 0.002 < 0.005 < untried


def test_sparse_past_studies_of_other_pools_and_lengths_guide_the_first_choice():
    rng, past = np.random.default_rng(0), []
    for segments, height in ((3, 0.4), (8, 0.6)):
        configs = rng.random((20, 2))
        run_for = rng.integers(0, segments + 1, (20, 1))
        past.append(Curves(configs, np.where(np.arange(segments) < run_for, hill(configs, segments, height), np.nan)))
    pool = rng.random((100, 2))
    for seed in range(3):
        first = FreezeThaw(pool, 5, 30, sampler=GaussianProcessSampler(past), seed=seed).ask()
        assert abs(pool[first, 0] - 0.7) < 0.1


def test_the_search_recovers_from_a_misleading_past():
    pool = np.random.default_rng(0).random((40, 2))
    table = hill(1 - pool, 4)
    past = [Curves(pool, hill(pool, 4, height)) for height in (0.4, 0.5)]
    search = FreezeThaw(pool, 4, 40, sampler=GaussianProcessSampler(past))
    while (index := search.ask()) is not None:
        search.tell(index, table[index, np.isfinite(search.curves.scores[index]).sum()])
    assert search.best.score > table.max() - 0.03


def test_completing_keeps_what_was_seen_and_fills_the_rest():
    configs = np.linspace(0, 1, 21)[:, None]
    truth = hill(configs, 4)
    scores = truth.copy()
    scores[1::2] = np.nan
    filled, doubt = (part[::-1] for part in complete(Curves(configs, scores), configs[::-1]))
    np.testing.assert_array_equal(filled[::2], truth[::2])
    np.testing.assert_allclose(filled, truth, atol=0.02)
    assert (doubt > 0).tolist() == np.isnan(scores).tolist()


def test_resampling_goes_by_the_share_of_training():
    assert resample(np.array([[1.0, 2, 3, 4]]), 2).tolist() == [[2, 4]]
    assert resample(np.array([[2.0, 4]]), 4).tolist() == [[2, 2, 3, 4]]


def test_thinning_keeps_the_ends_of_each_run():
    kept = _prepare(Cells(*np.divmod(np.arange(200), 20), np.ones(200)), NO_SQUASH, 30)
    assert sorted(zip(kept.rows, kept.segments, strict=True)) == [
        (row, segment) for row in range(10) for segment in (0, 3, 19)
    ]


def test_a_sampler_shared_by_two_studies_mixes_nothing_up():
    pool, shared, order = np.linspace(0, 1, 6)[:, None], GaussianProcessSampler(), np.arange(6).repeat(2)
    shared.forecast(Curves(pool, hill(pool, 2)), order)
    other = Curves(pool, hill(1 - pool, 2))
    fresh = GaussianProcessSampler().forecast(other, order)
    np.testing.assert_array_equal(shared.forecast(other, order).moments(), fresh.moments())


def test_bad_studies_are_refused():
    one = Curves([[0.5]], [[0.5]])
    with pytest.raises(ValueError, match=r"`scores\[0, 1\]` is 2.3"):
        Curves([[0.5]], [[0.5, 2.3]])
    with pytest.raises(ValueError, match="got shape"):
        Curves([[0.5]], [0.5])
    with pytest.raises(ValueError, match=r"`past\[1\]` holds no score"):
        GaussianProcessSampler([one, Curves([[0.5]], [[np.nan]])])
    with pytest.raises(ValueError, match="one search space"):
        FreezeThaw([[0.5, 0.5]], 2, 5, sampler=GaussianProcessSampler([one])).ask()
