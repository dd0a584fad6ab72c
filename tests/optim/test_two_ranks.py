import pytest
import torch
from torch import nn

from benchmarks._exchange import together
from hf_optim import SADL
from tests import tiny
from tests.optim.cases import MAIN, Bowl, assert_equal
from tests.optim.test_sadl_exchange import ranks_of, train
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
    assert_equal(*(rank["ends"][1] for rank in found["sadl_weights"]))


def test_ranks_that_keep_their_own_states_resume_exactly(found):
    for rank in found["own states"]:
        for unbroken, resumed in rank:
            assert_equal(resumed, unbroken)


def test_sadl_replaces_ddps_all_reduce(found):
    assert found["traffic of DDP"][0] == pytest.approx(1, abs=0.01)
    for name in ("traffic", "traffic in DPO"):
        assert all(1 / 105 < share < 1 / 95 for share in found[name]), name
    assert all(1 / 125 < share < 1 / 105 for share in found["traffic of weights"])
    assert found["traffic of local steps"][0] == pytest.approx(0.01 / 4, rel=0.05)


def test_two_workers_equal_one_on_the_joined_batch_whatever_the_buckets_and_overflows(found):
    model = Bowl()
    model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer = SADL(model.parameters(), 0.01, 0.25, exchange="updates")
    for step in range(4):
        ((model(2 * step) + model(2 * step + 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(found["loop"][0], tiny.weights(model))
    for weights in (*found["loop"], *found["small buckets"], *found["overflow"]):
        assert_equal(weights, found["loop"][0])


def test_real_ranks_do_what_the_simulated_ones_do(found):
    models, optimizers = ranks_of(2)
    train(models, optimizers, range(10))
    together(SADL.flush, optimizers)
    for rank, (weights, shards) in enumerate(found["real ranks"]):
        assert_equal(weights, tiny.weights(models[0]))
        assert shards.tolist() == [[2 * rank, 2 * rank + 1], [2 * rank + 10, 2 * rank + 11]]


@pytest.mark.parametrize("run", [0, 1], ids=["shorter than a round", "stopped early"])
def test_a_stock_trainer_saves_the_ranks_consensus(found, run):
    (first, saved), (second, _) = (rank[run] for rank in found["consensus"])
    assert_equal(first, second)
    assert_equal(saved, {name: second[name] for name in saved})
    assert not saved["lm_head.weight"].equal(tiny.model().lm_head.weight)


def test_ranks_of_the_first_release_go_on_from_their_mean(found):
    (first, first_end), (second, second_end) = found["first release"]
    assert not first["weights.0"].equal(second["weights.0"])
    assert_equal(first_end, second_end)
    torch.testing.assert_close(first_end, {name: (first[name] + second[name]) / 2 for name in first})


def test_ddp_keeps_its_other_duties(found):
    assert_equal(*found["batch norm"])
    assert_equal(*found["after sadl"])


def test_per_layer_updates_are_refused_before_any_weight_moves(found):
    assert all("run one process" in message and unchanged for message, unchanged in found["per layer"])
