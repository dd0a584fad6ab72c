import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from hf_optim.losses.multilabel import asymmetric, binary_cross_entropy, class_balanced, focal, squared_error

GENERATOR = torch.Generator().manual_seed(0)
LOGITS = 3 * torch.randn(16, 3, generator=GENERATOR, dtype=torch.float64)
TARGETS = (torch.rand(16, 3, generator=GENERATOR) < 0.4).double()
BALANCED = partial(class_balanced, counts=torch.tensor([1, 2, 0]), beta=0.5)
LINEAR = [binary_cross_entropy, focal, asymmetric, partial(asymmetric, margin=0), BALANCED]


def test_without_exponents_and_margin_all_are_cross_entropy():
    p = LOGITS.sigmoid()
    expected = -TARGETS * p.log() - (1 - TARGETS) * (1 - p).log()
    for loss in (binary_cross_entropy, partial(focal, gamma=0), partial(asymmetric, gamma_negative=0, margin=0)):
        assert_close(loss(LOGITS, TARGETS), expected)


def test_worked_examples():
    logits, targets = torch.tensor([[0.8, 0.8, 0.04]]).logit(), torch.tensor([[1.0, 0, 0]])
    entropy = [-math.log(0.8), -math.log(0.2), -math.log(0.96)]
    cases = {
        focal: [0.2**2 * entropy[0], 0.8**2 * entropy[1], 0.04**2 * entropy[2]],
        partial(asymmetric, gamma_positive=1): [0.2 * entropy[0], -(0.75**4) * math.log(0.25), 0],
        squared_error: [0.04, 0.64, 0.0016],
        BALANCED: [9 / 8 * entropy[0], 3 / 4 * entropy[1], 9 / 8 * entropy[2]],  # 1, 2/3 and 1, over their mean
    }
    for loss, expected in cases.items():
        assert_close(loss(logits, targets), torch.tensor([expected]))


@pytest.mark.parametrize("loss", LINEAR)
def test_a_mixed_target_mixes_the_losses(loss):
    mixed = 0.3 * loss(LOGITS, TARGETS) + 0.7 * loss(LOGITS, TARGETS.flip(0))
    assert_close(loss(LOGITS, 0.3 * TARGETS + 0.7 * TARGETS.flip(0)), mixed)


@pytest.mark.parametrize(
    "loss", [*LINEAR, squared_error, partial(focal, gamma=0.5), partial(asymmetric, gamma_negative=0.5)]
)
def test_extreme_logits_give_finite_values_and_gradients(loss):
    logits = torch.tensor([[-1e4, 1e4, -3.0]] * 2, requires_grad=True)
    value = loss(logits, torch.tensor([[0.0] * 3, [1.0] * 3])).sum()
    value.backward()
    assert value.isfinite() and logits.grad.isfinite().all()
