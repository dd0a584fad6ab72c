import pytest
import torch
from torch import nn

from hf_optim import SADL
from tests import tiny
from tests.optim.cases import MAIN, Bowl, assert_equal
from tests.processes import launch_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("optim_ranks")]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Each scenario's findings on rank 0 and on rank 1."""
    folder = tmp_path_factory.mktemp("ranks")
    launch_two_ranks("tests.optim.two_ranks", folder)
    first, second = (torch.load(folder / f"{rank}.pt") for rank in range(2))
    return {name: (first[name], second[name]) for name in first}


@pytest.mark.parametrize("name", [*MAIN, *(f"{name} bf16" for name in MAIN), "local_steps"])
def test_ranks_hold_identical_weights_and_resume_exactly(found, name):
    expected = found[name][0]["ends"][0]
    assert not expected["model.norm.weight"].equal(torch.ones(32, dtype=expected["model.norm.weight"].dtype))
    for rank in found[name]:
        assert rank["warnings"] == []
        for weights in rank["ends"]:
            assert_equal(weights, expected)


def test_a_resume_inside_a_round_keeps_the_ranks_equal_and_says_what_it_lost(found):
    first, second = found["inside a round"]
    assert_equal(first["ends"][0], found["local_steps"][0]["ends"][0])  # saving changed nothing
    assert_equal(first["ends"][1], second["ends"][1])
    assert first["warnings"] == [] and "goes on from rank 0's local progress" in second["warnings"][0]
    assert "goes on from rank 0's" in found["sadl_weights"][1]["warnings"][0]


def test_ranks_that_keep_their_own_states_resume_exactly(found):
    for rank in found["own states"]:
        for unbroken, resumed in rank:
            assert_equal(resumed, unbroken)


def test_sadl_replaces_ddps_all_reduce(found):
    assert found["traffic of DDP"][0] == pytest.approx(1, abs=0.01)
    for name in ("traffic", "traffic in DPO", "traffic of weights"):
        assert all(1 / 105 < share < 1 / 95 for share in found[name]), name
    assert found["traffic of local steps"][0] == pytest.approx(0.01 / 4, rel=0.05)


def test_two_workers_equal_one_on_the_joined_batch_whatever_the_buckets_and_overflows(found):
    model = Bowl()
    model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer = SADL(model.parameters(), 0.01, 0.25)
    for step in range(4):
        ((model(2 * step) + model(2 * step + 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(found["loop"][0], tiny.weights(model))
    for weights in (*found["loop"], *found["small buckets"], *found["overflow"]):
        assert_equal(weights, found["loop"][0])
    for clean, overflowed in found["weights overflow"]:
        assert_equal(overflowed, clean)


def test_exchanging_weights_brings_the_ranks_to_their_mean(found):
    (apart, mixed, flushed), (other, other_mixed, other_flushed) = found["mixing"]
    assert (apart["weights.0"] - other["weights.0"]).abs().max() > 1e-3
    for weights in (mixed, other_mixed):
        torch.testing.assert_close(weights["weights.0"], (apart["weights.0"] + other["weights.0"]) / 2)
    assert_equal(flushed, other_flushed)


def test_ddp_keeps_its_other_duties(found):
    assert_equal(*found["batch norm"])
    assert_equal(*found["after sadl"])


def test_per_layer_updates_are_refused_before_any_weight_moves(found):
    assert all("run one process" in message and unchanged for message, unchanged in found["per layer"])
