"""A checkpoint goes on with another number of processes, and ends as an unbroken run on one does."""

import pytest
import torch
from torch.testing import assert_close

from tests.processes import run
from tests.scaling import resharded

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resharded")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resharded")
    run("-m", resharded.__name__, folder)
    return folder


@pytest.fixture(scope="module")
def on_three(root):
    return torch.load(root / "resumed.pt")


@pytest.mark.parametrize("name", resharded.OPTIMIZERS)
def test_an_optimizers_state_goes_from_one_or_two_ranks_to_three_and_from_two_to_one(root, on_three, name):
    unbroken = resharded.bowl_run(name, range(4))
    on_one = resharded.bowl_run(name, range(2, 4), resume_from=root / "bowl 2" / name)
    tolerance = {"8bit": 5e-4, "int8": 2e-3}.get(name, 1e-8)  # each shard is quantised apart; a step is about 1e-2
    for weights in (on_one, on_three["bowl", name, 1], on_three["bowl", name, 2]):
        assert_close(weights, unbroken, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["pro", "sft", "pazo"])
def test_a_trainer_keeps_its_state_and_its_place_in_the_data(root, on_three, tmp_path, name):
    build = resharded.trainers(root, tmp_path)[name]
    unbroken = resharded.trained(name, build)
    on_one = resharded.trained(name, build, resharded.checkpoint(root, 2, name))
    for weights in (on_one, on_three[name, 1], on_three[name, 2]):
        assert_close(weights, unbroken, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["pro", "sft"])
def test_the_ranks_files_hold_no_weights(root, name):
    files = sorted(resharded.checkpoint(root, 2, name).glob("rank_*"))
    assert [torch.load(file, weights_only=True)["weights"] for file in files] == [{}, {}]


def test_another_global_batch_is_refused(root, tmp_path):
    trainer = resharded.trainers(root, tmp_path)["pro"](gradient_accumulation_steps=3)
    with pytest.raises(ValueError, match="has 6 rows in a step and this run 3"):
        trainer.train(resharded.checkpoint(root, 2, "pro"))


def test_a_model_of_another_size_is_refused(root, saved, tmp_path):
    trainer = resharded.trainers(root, tmp_path)["pazo"](model=saved["pivot"])
    with pytest.raises(ValueError, match="model shape"):
        trainer.train(resharded.checkpoint(root, 2, "pazo"))
