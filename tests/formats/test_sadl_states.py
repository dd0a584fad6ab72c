"""SADL's stored states, on one and several ranks."""

import torch

from benchmarks._exchange import linked_ranks
from hf_optim import SADL
from tests.formats import FIXTURES
from tests.optim.cases import Bowl, run
from tests.optim.test_sadl_exchange import train

FOLDER = FIXTURES / "sadl_exchange_v1"


def bowl_of(stored):
    model = Bowl(torch.float32, stored["shapes"])
    model.load_state_dict(stored["model"])
    return model


def test_a_round_that_was_on_its_way_arrives():
    stored = torch.load(FOLDER / "ranks.pt", weights_only=True)
    models = [bowl_of(stored) for _ in stored["optimizers"]]
    optimizers = linked_ranks(models, 0.01)
    for optimizer, state in zip(optimizers, stored["optimizers"], strict=True):
        optimizer.load_state_dict(state)
    torch.testing.assert_close(train(models, optimizers, [9]), stored["next"])


def test_the_first_releases_exchange_of_weights_goes_on():
    stored = torch.load(FOLDER / "first_release.pt", weights_only=True)[0]
    model = bowl_of(stored)
    optimizer = SADL(model, 0.01, 0.25)
    optimizer.load_state_dict(stored["optimizer"])
    torch.testing.assert_close(run(model, optimizer, [4]), stored["next"])
