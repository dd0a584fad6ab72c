"""Our optimizers' state goes through `torch.distributed.checkpoint`, as the stock trainers send it under FSDP2."""

import pytest
import torch
from torch.testing import assert_close

from tests.optim import cases
from tests.processes import launch_two_ranks
from tests.scaling import sharded, stock

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stock")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    launch_two_ranks(stock.__name__, folder)
    return folder, torch.load(folder / "rank_1.pt")


@pytest.mark.parametrize(("name", "kind"), stock.IN_TRAINER)
def test_the_stock_trainer_resumes_bit_for_bit(run, name, kind):
    unbroken, resumed = run[1][name, kind]
    assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("name", stock.VARIANTS)
def test_a_gathered_state_goes_on_on_as_many_ranks_and_on_one(run, name):
    folder, results = run
    assert_close(results[name]["resumed"], results[name]["unbroken"], rtol=0, atol=0)

    model, saved = sharded.bowl(sharded=False), torch.load(folder / f"{name}.bin", weights_only=True)
    model.load_state_dict(results[name]["halfway"])
    optimizer = stock.VARIANTS[name].build(model)
    if "8bit" in name:
        with pytest.raises(ValueError, match="Resume on 2"):
            optimizer.load_state_dict(saved)
    else:
        optimizer.load_state_dict(saved)
        assert_close(cases.run(model, optimizer, range(4, 7)), results[name]["unbroken"], rtol=1e-8, atol=1e-8)
