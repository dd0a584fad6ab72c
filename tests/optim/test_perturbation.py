import copy

import pytest
import torch
from torch import nn

from hf_optim.optim.pazo import perturbation
from hf_optim.optim.pazo.noise import Direction, normal
from hf_optim.optim.pazo.perturbation import perturbed
from hf_optim.scoring.engine import Engine
from hf_optim.scoring.rendering import Encoded
from tests import tiny

IDS = torch.randint(300, (2, 9), generator=torch.Generator().manual_seed(0))


def probed_and_moved(model, evaluate):
    """`evaluate` under a probe, and on a copy whose weights were really moved."""
    moved = copy.deepcopy(model.eval())
    directions = {weight: Direction(1000 + index, 0.05) for index, weight in enumerate(model.parameters())}
    with torch.no_grad():
        for weight, direction in zip(moved.parameters(), directions.values(), strict=True):
            weight += 0.05 * normal(direction.seed, 0, weight.numel(), weight.device).view(weight.shape)
        with perturbed(directions):
            actual = evaluate(model)
        assert not actual.allclose(evaluate(model), atol=1e-3)
        return actual, evaluate(moved)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_probe_equals_moving_the_weights(architecture, monkeypatch):
    monkeypatch.setattr(perturbation, "_CPU_TILE", 1500)
    torch.testing.assert_close(
        *probed_and_moved(tiny.model(architecture), lambda lm: lm(IDS).logits), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("architecture", ["qwen2", "phi"], ids=["tied", "biased head"])
@pytest.mark.parametrize("normalize", [True, False])
def test_the_scoring_engine_sees_it_too(architecture, normalize):
    def scores(model):
        engine = Engine(model)
        return engine(engine.packer([Encoded([5, 6, 7], [[8], [9, 10]])]), normalize=normalize).logps

    torch.testing.assert_close(*probed_and_moved(tiny.model(architecture), scores), atol=1e-4, rtol=0)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.recurrence = nn.Conv2d(2, 4, 2), nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.table = nn.Parameter(torch.randn(5, 4))
        self.convolution.to(memory_format=torch.channels_last)

    def forward(self):
        hidden = self.convolution(torch.arange(18.0).view(1, 2, 3, 3) / 9).flatten(2)
        picked = self.table[-1] + self.table[1:3].sum(0) + self.table[torch.tensor([-2, 0])].sum(0) + self.table[:4, 0]
        return self.attention(self.recurrence(hidden)[0] + picked + torch.cat([self.table.data, self.table]).sum(0))


def test_any_way_of_reading_a_weight_sees_it():
    torch.testing.assert_close(*probed_and_moved(Assorted(), lambda model: model()))


def test_what_cannot_be_shifted_raises_and_leaves_the_weight_as_it_was():
    table = nn.Embedding(5, 4)
    for error, action in (
        (IndexError, lambda: table(torch.tensor([5]))),
        (RuntimeError, lambda: table.weight.data_ptr()),
        (RuntimeError, lambda: table.weight.div_(2)),
    ):
        with pytest.raises(error), perturbed({table.weight: Direction(0)}):
            action()
        assert type(table.weight) is nn.Parameter and not vars(table.weight)
