import pytest
import torch
from torch.testing import assert_close

from tests.optim import sara_ranks
from tests.processes import launch_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sara_ranks")]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sara")
    launch_two_ranks(sara_ranks.__name__, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("route", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", sara_ranks.VARIANTS)
def test_two_ranks_split_the_decompositions_and_end_as_one_process(found, name, route):
    expected, alone = sara_ranks.variant(name, [0, 1])
    (first, first_count), (second, second_count) = (rank[name, route] for rank in found)
    assert (alone, first_count, second_count) == (15, 9, 6)  # five matrices, three times
    assert_close(first, second, rtol=0, atol=0)
    # A shard sums its products in another order, and has its own dither.
    assert_close(first, expected, rtol=0, atol=0 if route == "ddp" else 2e-3 if name == "bf16" else 1e-12)


@pytest.mark.parametrize("case", sara_ranks.UNLIKE)
def test_ranks_whose_optimizers_differ_each_do_what_one_process_would(found, case):
    for rank in (0, 1):
        assert_close(found[rank][case][0], sara_ranks.unlike(case, rank, is_alone=True)[0], rtol=0, atol=0)


def test_the_work_is_still_split_after_an_overflow(found):
    assert [rank["an overflow on all"][1] for rank in found] == [6, 4]


def test_a_weight_that_ddp_ignores_gets_the_basis_of_its_own_gradient(found):
    for rank in (0, 1):
        weights, count = found[rank]["own expert"]
        assert weights[0].equal(sara_ranks.variant("plain", [rank])[0][0]) and count == 3 + 6


def test_a_rank_may_run_out_of_data_between_refreshes(found):
    assert [rank["uneven inputs"][1] for rank in found] == [6, 4]
