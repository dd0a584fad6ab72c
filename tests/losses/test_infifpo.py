import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_optim.losses.dpo import Pairs, ipo, sigmoid
from hf_optim.losses.infifpo import FUSION_RULES, fuse, wrpo_chosen
from tests.losses.cases import options

SIDES = torch.tensor([True, False])
INITIAL = torch.tensor([-0.8, -1.0])
NOW = torch.tensor([-0.75, -1.05])
SOURCES = torch.tensor([[-0.6, -0.9, -0.7], [-0.9, -1.4, -1.1]])

score = st.floats(-30, -0.01)
cases = st.integers(1, 4).flatmap(
    lambda n: st.lists(st.lists(score, min_size=n + 1, max_size=n + 1), min_size=2, max_size=2)
)
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def margin_to(reference, now=NOW):
    return (now[0] - reference[0]) - (now[1] - reference[1])


@pytest.mark.parametrize(
    ("rule", "sources", "expected"),
    [
        ("max_margin", SOURCES, (-0.6, -1.4, -0.5, 1.501929, 0.490000)),
        ("average", SOURCES, (-0.7, -1.166667, -0.166667, 0.923027, 0.134444)),
        ("confidence", SOURCES, (-0.690411, -1.143564, -0.153153, 0.902803, 0.124717)),
        ("max_margin", INITIAL[:, None], (-0.8, -1.0, 0.1, 0.575939, 0.010000)),
    ],
)
def test_worked_example(rule, sources, expected):
    fused = fuse(sources, INITIAL, SIDES, rule=rule).score
    margin = margin_to(fused)
    pairs = Pairs(NOW[None], fused[None], torch.ones(1, 2))
    found = [*fused, margin, *sigmoid(pairs, options(2.5)), *ipo(pairs, options(2.5))]
    assert [value.item() for value in found] == pytest.approx(expected, abs=1e-6)


def test_wins_and_clips():
    fusion = fuse(SOURCES, INITIAL, SIDES)
    assert fusion.wins.tolist() == [[1, 0, 0], [0, 1, 0]]
    assert fusion.clipped.tolist() == [[False, True, False], [True, False, False]]


def test_nobody_wins_when_all_are_clipped():
    fusion = fuse(torch.tensor([[-2.0, -3.0], [-0.1, -0.2]]), INITIAL, SIDES)
    assert torch.equal(fusion.score, INITIAL)
    assert not fusion.wins.any()


def test_the_live_rule_flips_once_the_pivot_passes_the_middle():
    fusion = fuse(SOURCES, INITIAL, SIDES, rule="max_margin_live", current=torch.tensor([-0.65, -1.05]))
    assert fusion.score.tolist() == pytest.approx([-0.8, -1.4])


@seeded
@given(cases)
def test_unclipped_max_margin_is_the_furthest_probability(case):
    table = torch.tensor(case, dtype=torch.float64)
    fused = fuse(table[:, 1:], table[:, 0], SIDES, clip=False).score
    for (pivot, *sources), found in zip(case, fused.tolist(), strict=True):
        furthest = max(abs(math.exp(source) - math.exp(pivot)) for source in sources)
        assert abs(math.exp(found) - math.exp(pivot)) == pytest.approx(furthest, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("clip", [True, False])
def test_summed_scores_do_not_underflow(clip):
    sources = torch.tensor([[-990.0, -900.0, -1100.0], [-1100.0, -1300.0, -1200.0]])
    assert fuse(sources, torch.tensor([-1000.0, -1000.0]), SIDES, clip=clip).score.tolist() == [-900, -1300]


@seeded
@given(cases)
def test_clipping_asks_for_a_margin_and_max_margin_for_the_largest(case):
    table = torch.tensor(case, dtype=torch.float64)
    initial, sources = table[:, 0], table[:, 1:]
    asked = {rule: -margin_to(fuse(sources, initial, SIDES, rule=rule).score, initial) for rule in FUSION_RULES}
    assert min(asked.values()) >= -1e-9
    assert asked["max_margin"] >= max(asked.values()) - 1e-9
    idle = torch.stack([initial[0] - 1, initial[1] / 2])[:, None]
    rearranged = torch.cat([idle, sources.flip(1), sources], 1)
    assert torch.equal(fuse(rearranged, initial, SIDES).score, fuse(sources, initial, SIDES).score)


def test_the_gradient_reaches_only_the_pivot():
    now, sources = NOW.clone().requires_grad_(), SOURCES.clone().requires_grad_()
    sigmoid(Pairs(now[None], fuse(sources, INITIAL, SIDES).score[None], torch.ones(1, 2)), options(2.5)).backward()
    slope = 2.5 / (1 + math.exp(2.5 * -0.5))
    assert now.grad.tolist() == pytest.approx([-slope, slope])
    assert sources.grad is None


def test_wrpo_moves_between_the_two_pairs():
    chosen, own, rejected = torch.tensor([0.3, 0.1, -0.2])
    assert [(wrpo_chosen(chosen, own, share) - rejected).item() for share in (1, 0)] == pytest.approx([0.5, 0.3])
