"""The optimizers under test, and small problems for them. An entry in `MAIN` gets the whole shared suite."""

import io
from typing import NamedTuple

import pytest
import torch
from torch import nn

from hf_optim import PaZO
from hf_optim.optim.names import optimizer_class
from hf_optim.optim.precision import derive_seed
from hf_optim.optim.sadl.sketch import Sketch
from tests import tiny
from tests.optim import reference

SHAPES = [(6, 10), (10, 6), (6, 6), (3, 5, 7), (6,)]


def dense_sketch(sizes, compression, kind, seed):
    """The matrix of a sketch, column by column."""
    sketch = Sketch(sizes, compression, kind, seed, torch.empty(0, dtype=torch.float64))
    return torch.stack([sketch.compress(unit.split(sizes)) for unit in torch.eye(sum(sizes)).double()], 1)


class Case(NamedTuple):
    name: str
    options: dict
    transcription: object = None

    @property
    def kind(self):
        return optimizer_class(self.name)

    def build(self, params, lr=1e-2, **changes):
        return self.kind.factory()(params, lr=lr, **{**self.options, **changes})


def _galore(**options):
    options = {"rank": 3, "update_interval": 3, "inner": "adam", **options}
    return Case("sara", {"subspace": "top", **options}, lambda weights: reference.GaLore(weights, **options))


def _sadl(sketch="srht", **options):
    def transcription(weights):
        sizes, share = [weight.numel() for weight in weights], 0.25 / (1 + options.get("split", False))

        def matrix(round_number, half):
            return dense_sketch(sizes, share, sketch, derive_seed(0, "sketch", round_number, half))

        return reference.Sketched(weights, matrix=matrix, **options)

    return Case("sadl", {"exchange": "updates", "compression": 0.25, "sketch": sketch, **options}, transcription)


def _msam(base):
    options = {"rho": 0.3, "base": base}
    return Case("msam", options, lambda weights: reference.MomentumSAM(weights, warmup=2, **options))


# One of each optimizer. `CASES` adds variants, which skip the slower tests.
MAIN = {
    "sara": Case("sara", {"rank": 3, "update_interval": 3}),
    "sadl": _sadl(),
    "msam": _msam("adamw"),
    "alto": Case("alto", {}, reference.Alto),
    "adaptor": Case("exploration_adaptor", {}, reference.Exploring),
}
CASES = MAIN | {
    "muon": Case(
        "sara",
        {"rank": 3, "update_interval": 3, "subspace": "top"},
        lambda weights: reference.Orthogonalized(weights, rank=3, update_interval=3),
    ),
    "galore": _galore(),
    "fira": _galore(residual=True),
    "transport": _galore(moments="transport"),
    "adafactor": _galore(inner="adafactor"),
    "adam_mini": _galore(inner="adam_mini", residual=True),
    "8bit": Case("sara", {"rank": 3, "update_interval": 3, "inner": "adam_8bit", "moments": "transport"}),
    "golore": Case("sara", {"rank": 3, "update_interval": 3, "subspace": "random"}),
    "count_sketch": _sadl("count_sketch", amsgrad=True),
    "gaussian_split": _sadl("gaussian", split=True, amsgrad=True),
    "local_steps": _sadl(local_steps=2, local_lr=0.1),
    "sadl_weights": Case("sadl", {"betas": (0.9, 0.999)}, reference.AdamW),
    "msam_sgd": _msam("sgd"),
    "adaptor_around_msam": Case("exploration_adaptor", {"base": optimizer_class("msam"), "alpha": 0.5, "beta": 0.01}),
}


def over(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


class Bowl(nn.Module):
    """Tall, wide, square, stacked and 1-D weights, under a loss whose gradient depends on the weights and the step."""

    def __init__(self, dtype=torch.float64, shapes=SHAPES):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(shape, generator=generator).to(dtype) for shape in shapes)

    def forward(self, step):
        return bowl_loss(self.weights, step)


def bowl_loss(weights, step):
    generator = torch.Generator().manual_seed(step + 1)
    targets = [torch.randn(weight.shape, generator=generator) for weight in weights]
    return sum(
        (w.double() - t).cosh().log().sum() + w.double().sin().sum() for w, t in zip(weights, targets, strict=True)
    )


def run(model, optimizer, steps, scheduler=None):
    for step in steps:
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()
    return tiny.weights(model)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_equal(actual, expected):
    """Bit for bit and dtype for dtype, through nested containers."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_equal(actual[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def step_on(loss, optimizer):
    if isinstance(optimizer, PaZO):
        optimizer.step(loss)
    else:
        optimizer.train()
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
