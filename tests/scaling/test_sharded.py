from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.processes import launch_two_ranks
from tests.scaling import sharded

pytestmark = pytest.mark.xdist_group("sharded")


@pytest.fixture(scope="module")
def run(saved, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("sharded"), Path(saved["pivot"]).parent
    launch_two_ranks(sharded.__name__, folder, models)
    return folder, models, *(torch.load(folder / f"rank_{rank}.pt") for rank in (0, 1))


def test_optimizers_match_one_process(run):
    *_, first, second = run
    assert_close(first["optimizers"], second["optimizers"], rtol=0, atol=0)
    assert_close(first["optimizers"], sharded.optimizer_outcomes(sharded=False), rtol=1e-8, atol=1e-8)


def test_ranks_call_a_sharded_source_equally_often_after_a_partial_cache_hit(run):
    # Under the source and under the pivot: 5 new rows in batches of 2, then 6 held-out ones. Each leaves the second
    # rank one idle row.
    calls = [results["calls after a partial hit"] for results in run[2:]]
    assert calls == [[2, 1, 2, 1, 2, 2, 2, 2], [2, 1, 2, 1, 2, 1, 2, 1]]


def test_the_best_model_is_read_from_its_checkpoint(run):
    folder, _, first, _ = run
    best = PeftModel.from_pretrained(tiny.model("llama", 308), folder / "best/out/checkpoint-2", is_trainable=True)
    assert_close(first["best"], tiny.weights(best), rtol=0, atol=0)


def test_a_sharded_checkpoint_goes_on_under_ddp(run):
    assert_close(run[2]["infifpo, resumed under DDP"], run[2]["infifpo"]["weights"], rtol=1e-3, atol=5e-5)


@pytest.mark.parametrize("name", [name for name, _ in sharded.cases(Path(), Path(), 1)])
def test_a_sharded_run_matches_one_process_resumes_exactly_and_saves_a_whole_model(run, tmp_path, name):
    folder, models, first, second = run
    alone = sharded.outcome(dict(sharded.cases(tmp_path, models, 1))[name])
    for route in {name, f"{name}, by Accelerate"} & first.keys():
        assert_close(first[route], second[route], rtol=0, atol=0)
        assert_close(first[route], alone, rtol=1e-3, atol=5e-5)
        assert_close(first[f"{route}, resumed"], first[route], rtol=0, atol=0)
    if "lora" in name:
        exported = PeftModel.from_pretrained(
            tiny.model("llama" if "hybrid" in name else "qwen2", 308), folder / name / "out", is_trainable=True
        )
    else:
        exported = AutoModelForCausalLM.from_pretrained(folder / name / "out")
    assert_close(tiny.weights(exported), first[name]["weights"], rtol=0, atol=0)
    assert "distributed_config" not in exported.config.to_json_string()
