"""The equilibrium of win rates."""

import numpy as np
import pandas as pd
import pytest
import torch

from hf_optim.solvers.quantum import rank_models

# In a cycle of three, each weight is proportional to the margin between the other two.
CYCLE = np.array([[0.5, 0.7, 0.4], [0.3, 0.5, 0.8], [0.6, 0.2, 0.5]])
WEIGHTS = [3 / 6, 1 / 6, 2 / 6]


def test_a_cycle_shares_the_weight():
    ranking = rank_models(torch.tensor(CYCLE), ["x", "y", "z"])
    np.testing.assert_allclose(ranking.weights, WEIGHTS, atol=1e-6)
    np.testing.assert_allclose(ranking.scores, 0.5, atol=1e-7)
    assert ranking.order == ["x", "z", "y"] and ranking.mean_win_rates == pytest.approx([0.55, 0.55, 0.4])


def test_the_best_model_takes_all_and_the_rest_follow_their_strength():
    strength = np.array([0.3, 1.0, -1.0, 0.9])
    ranking = rank_models(1 / (1 + np.exp(strength - strength[:, None])))
    assert ranking.weights == pytest.approx([0, 1, 0, 0]) and ranking.order == ["1", "3", "0", "2"]


def test_copies_split_a_weight_and_change_no_other():
    copies = [0, 1, 2, 2, 2, 2]
    ranking = rank_models(CYCLE[np.ix_(copies, copies)])
    np.testing.assert_allclose(ranking.weights, [3 / 6, 1 / 6, *[1 / 12] * 4], atol=1e-6)
    assert ranking.mean_win_rates.argmax() == 1


def test_a_triangle_a_frame_and_rates_without_draws_give_the_same(warned):
    triangle = np.where(np.tri(3), np.nan, CYCLE)
    assert rank_models(pd.DataFrame(triangle, list("xyz"), list("xyz"))).order == ["x", "z", "y"] and not warned()
    assert np.isnan(triangle[0, 0])
    assert rank_models(CYCLE - 0.1).weights == pytest.approx(WEIGHTS, abs=1e-6) and warned("draws")


def test_an_unfinished_ranking_warns(warned):
    assert rank_models(CYCLE, max_steps=2).gap > 1e-4 and warned("Raise `max_steps`")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((100 * CYCLE, "xyz"), "outside 0 to 1: 'x' against 'y'"),
        ((CYCLE + 0.1,), "sum to more than 1"),
        ((CYCLE[:2],), "must have the shape"),
        (([[0.5]],), "at least two"),
        ((CYCLE, "xyy"), "3 different names"),
        ((np.full((2, 2), np.nan),), "never met"),
        ((pd.DataFrame(CYCLE, list("xyz"), list("zyx")),), "reindex"),
    ],
)
def test_bad_rates_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rank_models(*arguments)
