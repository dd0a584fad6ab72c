import json
import re
import shutil
import sys

import pytest
import torch
import yaml
from datasets import Dataset
from huggingface_hub import ModelCard, constants, hf_api
from safetensors.torch import load_file

from hf_optim._cli.staged.judges import check_plain_numbers, last_number
from hf_optim._cli.staged.problems import answers_of
from hf_optim.reporting._results import EVALUATION_NAME, Evaluation
from hf_optim.trainers.fit.machine import Machine
from tests import tiny
from tests.cli import hub

JUDGES = """
def is_even(completions, **columns):
    return [len(completion[0]["content"]) % 2 == 0 for completion in completions]

def length(completions, **columns):
    return [len(completion[0]["content"]) for completion in completions]

def is_even_in_fives(completions, **columns):
    assert len(completions) <= 5
    with open(__file__ + ".log", "a") as log:
        log.write("." * len(completions))
    return is_even(completions)

def never(completions, **columns):
    return [False] * len(completions)
"""


@pytest.fixture
def recipe(hf_optim, saved, tmp_path):
    """Runs a pipeline on tiny models. Returns the stages that did work, and what it printed."""
    (tmp_path / "judges.py").write_text(JUDGES)
    for split, seed in (("train", 0), ("test", 1)):
        rows = {"prompt": list(tiny.pairs(6, seed=seed)["prompt"]), "level": [1, 2] * 3, "answer": ["4"] * 6}
        Dataset.from_dict(rows).to_json(tmp_path / "problems" / f"{split}.jsonl")
    tiny.pairs(4, sides=("completion",)).to_json(tmp_path / "short.jsonl")
    own = {
        "hybrid_cot": {"short_dataset_name": str(tmp_path / "short.jsonl"), "num_responses": 3, "judge": "is_even"},
        "infifpo_pipeline": {
            "source_models": [saved["qwen"], saved["gpt2"]],
            "pivot_num_responses": 3,
            "judge": "length",
        },
    }

    def run(name, *flags, **changes):
        settings = {
            "model_name_or_path": saved["pivot"],
            "dataset_name": str(tmp_path / "problems"),
            "max_new_tokens": 6,
        }
        settings |= tiny.settings(
            tmp_path, **{"sft_kwargs": {"learning_rate": 0.01, "num_train_epochs": 1}, **own[name], **changes}
        )
        settings["judge"] = (
            settings["judge"]
            if settings["judge"] in ("math", "last_number")
            else f"{tmp_path}/judges.py:{settings['judge']}"
        )
        (tmp_path / "run.yaml").write_text(yaml.safe_dump({k: v for k, v in settings.items() if v is not None}))
        printed = hf_optim(name, "--config", tmp_path / "run.yaml", *flags)
        return re.findall(r"^Stage (\w+)$", printed, re.MULTILINE), printed

    return run


def rows_of(tmp_path, stage, split="train"):
    return list(map(json.loads, (tmp_path / "out" / "_stages" / stage / f"{split}.jsonl").read_bytes().splitlines()))


def test_hybrid_cot_runs_its_stages_alone_and_repeats_only_what_changed(recipe, saved, tmp_path):
    with pytest.raises(SystemExit, match=r"'judge' needs \['sample'\]"):
        recipe("hybrid_cot", "--stages", "short", "judge")
    assert recipe("hybrid_cot", "--stages", "short", "sample")[0] == ["short", "sample"]
    stages, printed = recipe("hybrid_cot")
    assert stages == ["merge", "judge", "train", "evaluate"] and "Against the long model" in printed
    folders = saved["pivot"], *(tmp_path / "out" / "_stages" / name for name in ("short", "merge"))
    long, short, merged = (load_file(f"{folder}/model.safetensors")["lm_head.weight"] for folder in folders)
    assert torch.allclose(merged, 0.8 * long + 0.2 * short, atol=1e-6) and not torch.equal(long, short)
    assert [row["style"] for row in rows_of(tmp_path, "judge")] == ["long"] * 18 + ["short"] * 18
    report = Evaluation.load(tmp_path / "out" / EVALUATION_NAME).by_difficulty
    models = ("long", "short", "merged", "trained")
    assert [(row["difficulty"], row["model"]) for row in report] == [(d, m) for d in ("1", "2", "all") for m in models]
    card = (tmp_path / "out" / "README.md").read_text()
    assert "pivot, taught to reason" in card and "![By difficulty](difficulty.png)" in card
    assert recipe("hybrid_cot", logging_steps=2)[0] == []
    assert recipe("hybrid_cot", "--stages", "merge", "train", merge_weight=0.5)[0] == ["merge", "train"]
    shutil.rmtree(tmp_path / "out" / "_stages" / "sample")
    (tmp_path / "out" / "_stages" / "judge.json").write_text("{")
    assert recipe("hybrid_cot", merge_weight=0.5)[0] == ["sample", "judge", "evaluate"]
    (tmp_path / "out" / "_stages" / "judge.json").write_text('{"format_version": 2}')
    with pytest.raises(SystemExit, match="later version"):
        recipe("hybrid_cot", merge_weight=0.5)


def test_hybrid_cot_with_lora_exports_a_whole_model_and_judges_each_response_once(recipe, tmp_path, warned):
    recipe("hybrid_cot", use_peft=True, judge="is_even_in_fives", judging_batch_size=5)
    assert len((tmp_path / "judges.py.log").read_text()) == 2 * 6 * 3 + 4 * 6 and not warned("no pair")
    assert (tmp_path / "out" / "_stages" / "short" / "adapter_config.json").exists()
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_unsolved_problems_end_in_an_error_and_the_samples_stay(recipe, saved, tmp_path):
    options = {"short_model_name_or_path": saved["pivot"], "short_dataset_name": None, "sft_kwargs": None}
    with pytest.raises(SystemExit, match="6 are solved by neither style"):
        recipe("hybrid_cot", judge="never", **options)
    assert len(rows_of(tmp_path, "sample")) == 36
    assert recipe("hybrid_cot", "--stages", "sample", "judge", judge="math", **options)[0] == ["judge"]


def test_infifpo_from_prompts_to_the_hub(recipe, tmp_path, monkeypatch):
    stages, printed = recipe("infifpo_pipeline", loss_type=["wrpo"])
    assert stages == ["sample", "judge", "pair", "warm_up", "score", "train", "evaluate"]
    judged, halves = rows_of(tmp_path, "judge"), [rows_of(tmp_path, "pair", split) for split in ("warm_up", "train")]
    assert [row["model"] for row in judged] == ["qwen"] * 24 + ["gpt2"] * 24 + ["pivot"] * 18
    assert len({str(pair["prompt"]) for half in halves for pair in half}) == 2 * len(halves[0]) == 2 * len(halves[1])
    for pair in halves[1]:
        own = [row["reward"] for row in judged if row["prompt"] == pair["prompt"] and row["model"] == "pivot"]
        assert [len(pair[side][0]["content"]) for side in ("rejected", "chosen_pivot")] == [min(own), max(own)]
    record = json.loads((tmp_path / "out" / "hf_optim_run.json").read_text())
    assert record["model"].endswith("warm_up") and [source["name"] for source in record["details"]["sources"]] == [
        "qwen",
        "gpt2",
    ]
    assert "preference_accuracy" in printed and "mean_reward" in printed
    with hub.serve() as stand_in:
        monkeypatch.setattr(hf_api.api, "endpoint", stand_in.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        for expected in (["push"], []):
            assert (
                recipe("infifpo_pipeline", loss_type=["wrpo"], push_to_hub=True, hub_token="hf_secret")[0] == expected
            )
    uploads = dict(stand_in.uploads)
    assert "model.safetensors" in uploads and not any("/" in name for name in uploads)
    assert "mean_reward" in [entry.metric_type for entry in ModelCard(uploads["README.md"].decode()).data.eval_results]
    assert not any(b"hf_secret" in file.read_bytes() for file in tmp_path.glob("out/**/*") if file.is_file())


def test_the_last_number_is_a_judge_that_needs_no_extra(recipe, monkeypatch):
    texts = ["8 + 9 is 17.", "17 + 1 = 18", "So 1,200.50", "It is 3-17", "It is -17", "No idea", "17"]
    answers = [17, "17", 1200.5, "17", "-17", "17", "17"]
    assert last_number(texts, answers, [False] * 6 + [True]) == [True, False, True, True, True, False, False]
    with pytest.raises(ValueError, match=r"Row 1 .* `--judge math`"):
        check_plain_numbers(Dataset.from_dict({"answer": ["4", "1/2"]}), "the rows")
    monkeypatch.setitem(sys.modules, "math_verify", None)
    assert recipe("infifpo_pipeline", "--stages", "sample", "judge", judge="last_number")[0] == ["sample", "judge"]


@pytest.mark.parametrize(("other", "is_doubtful"), [("2,5", True), ("2.5", False)])
def test_a_point_beside_decimal_commas_may_separate_thousands(warned, other, is_doubtful):
    answers_of(Dataset.from_dict({"answer": ["1.500", other]}), "the rows")
    assert bool(warned("1.500 of the rows is read as a decimal")) == is_doubtful


def test_all_equal_rewards_end_in_an_error(recipe):
    with pytest.raises(SystemExit, match="all 6 prompts have all-equal rewards"):
        recipe("infifpo_pipeline", judge="never")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("hybrid_cot", {"short_dataset_name": None}, "short_model_name_or_path"),
        ("hybrid_cot", {"merge_weight": 2}, "merge_weight"),
        ("hybrid_cot", {"sft_kwargs": {"learning_rat": 1}}, "Did you mean `learning_rate`"),
        ("hybrid_cot", {"stages": ["sampel"]}, "the stages are"),
        ("hybrid_cot", {"difficulty_column": "hardness"}, "hardness"),
        ("hybrid_cot", {"judge": "absent"}, "no function 'absent'"),
        (
            "hybrid_cot",
            {"servers": {name: {"base_url": "http://localhost", "model": "m"} for name in "ab"}},
            "own name",
        ),
        ("infifpo_pipeline", {"source_models": None}, "source_models"),
        ("infifpo_pipeline", {"servers": {"other": {"base_url": "http://localhost", "model": "m"}}}, "'other'"),
        ("infifpo_pipeline", {"dataset_streaming": True}, "streaming"),
    ],
)
def test_bad_settings_are_refused_before_any_stage(recipe, tmp_path, name, changes, message):
    with pytest.raises(SystemExit, match=message):
        recipe(name, **changes)
    assert not (tmp_path / "out" / "_stages").exists()


def test_only_the_stages_still_to_run_must_fit(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "of", lambda device: Machine(450_000, 2**30))
    with pytest.raises(SystemExit, match=r"does not fit.\nTraining"):
        recipe("infifpo_pipeline")
    assert not (tmp_path / "out" / "_stages").exists()
    assert recipe("infifpo_pipeline", "--stages", "sample", "judge")[0] == ["sample", "judge"]
    assert recipe("infifpo_pipeline", check_fit=False)[0] == ["pair", "warm_up", "score", "train", "evaluate"]
    assert recipe("infifpo_pipeline")[0] == []


def test_sampling_takes_a_smaller_batch_where_the_cache_would_not_fit(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "of", lambda device: Machine(450_000, 2**30))
    printed = recipe("infifpo_pipeline", "--stages", "sample", max_new_tokens=40)[1]
    assert re.search(r"pivot samples \d responses at a time", printed) and len(rows_of(tmp_path, "sample")) == 66


@pytest.mark.parametrize("name", ["infifpo_pipeline", "hybrid_cot"])
def test_no_stage_widens_a_half_precision_model(recipe, tmp_path, name):
    recipe(name, model_name_or_path=tiny.save(tmp_path / "half", "llama", tiny.tokenizer(), dtype=torch.bfloat16))
    files = list(tmp_path.glob("out/**/model.safetensors"))
    assert len(files) > 1 and {weight.dtype for file in files for weight in load_file(file).values()} == {
        torch.bfloat16
    }
