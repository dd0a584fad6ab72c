import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.processes import run
from tests.scaling.recipes import weights_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("incidents")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("incidents")


@pytest.fixture(scope="module")
def codes(root):
    return json.loads(run("-m", "tests.scaling.incidents", root).stdout)


def log(folder):
    return (folder / "log").read_text()


@pytest.mark.parametrize("name", ["sharded", "sadl", "ddp"])
def test_two_hosts_without_shared_files_survive_a_dead_rank(root, codes, name):
    assert codes[name] == codes[f"{name}, resumed"] == [0, 0], log(root / f"{name} broken 0") + log(
        root / f"{name} broken 1"
    )
    assert codes[f"{name}, dead rank"] == [1, -9]
    first = log(root / f"{name} broken 0")
    last_whole = 2 if name == "ddp" else 4
    assert "another process has stopped" in first and f"Going on from out/checkpoint-{last_whole}" in first
    assert len({weights_in(root / f"{name}{run} {host}") for run in ("", " broken") for host in (0, 1)}) == 1
    assert json.loads((root / f"{name} 1" / "out" / "hf_optim_run.json").read_text())["global_batch_size"] == 4
    assert (root / f"{name} 1" / "out" / "checkpoint-7" / "rank_1_of_2.pt").exists() == (name != "ddp")


def test_sharding_and_ddp_agree_across_hosts(root, codes):
    sharded, plain = (load_file(root / f"{name} 0" / "out" / "model.safetensors") for name in ("sharded", "ddp"))
    torch.testing.assert_close(sharded, plain, rtol=0, atol=2e-3)


def test_a_sharded_pipeline_splits_its_sampling_and_leaves_everything_on_each_host(root, codes):
    assert codes["pipeline"] == [0, 0], log(root / "pipeline 0") + log(root / "pipeline 1")
    samples = [(root / f"pipeline {host}" / "out/_stages/sample/train.jsonl").read_text() for host in (0, 1)]
    assert samples[0] == samples[1] and weights_in(root / "pipeline 0") == weights_in(root / "pipeline 1")
    assert type(AutoModelForCausalLM.from_pretrained(root / "pipeline 1" / "out")).__name__ == "LlamaForCausalLM"


def test_two_runs_share_a_cache(root, codes):
    assert codes["one cache"] == [0, 0], log(root / "twin 0") + log(root / "twin 1")
    first, second = (load_file(root / f"twin {number}" / "out" / "model.safetensors") for number in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=2e-3)


def test_a_full_disk_is_explained_and_loses_neither_checkpoints_nor_an_earlier_model(root, codes):
    assert [codes[name] for name in ("full disk", "full disk, resumed", "overwritten")] == [[1], [0], [1]]
    text = log(root / "full disk")
    assert "error: Cannot write out/checkpoint-6" in text and "Going on from out/checkpoint-4" in text
    assert weights_in(root / "full disk") == weights_in(root / "alone") == weights_in(root / "overwritten")
    records = ((root / name / "out" / "hf_optim_run.json").read_text() for name in ("alone", "overwritten"))
    assert len(set(records)) == 1


def test_a_cache_that_cannot_be_written_is_explained(root, codes):
    assert codes["no cache"] == [1] and "HF_OPTIM_CACHE" in log(root / "no cache").splitlines()[-1]


@pytest.mark.xdist_group("kills")
def test_killed_recipes_end_with_the_same_weights_and_repeat_little():
    printed = run("-m", "tests.scaling.kills", "--kills", 6, "--cases", "pro with LoRA", "hybrid_cot").stdout
    outcomes = list(map(json.loads, printed.splitlines()))
    assert len(outcomes) == 6 and all(outcome["killed"] and outcome["same"] for outcome in outcomes)
    # Of ten passes, a kill may cost the two steps since a checkpoint, and the two that check the engine.
    assert max(outcome["repeated"] for outcome in outcomes) < 0.45
