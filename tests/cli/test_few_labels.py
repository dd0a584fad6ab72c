"""The fusion pipeline on a few labels, or a judge for a few, and many unlabelled prompts."""

import json
import re
import sys

import pytest
import torch
import yaml
from datasets import Dataset

from hf_optim import InfiFPOConfig, InfiFPOTrainer
from hf_optim.pipelines import InfiFPOPipelineArguments, few_labels, fusion, run_infifpo
from hf_optim.scoring import Scorer
from hf_optim.synthesis.problems import PromptArguments
from tests import tiny
from tests.cli.test_pipelines import rows_of
from tests.synthesis.servers import serving
from tests.trainers.test_calibrated_fusion import expert, load, pairs  # noqa: F401

# ruff: noqa: F811

BARE = ["a red bird", "the small river", "a dog and a cat"]
SHORT = {"max_new_tokens": 3, "pivot_num_responses": 3, "source_num_responses": 1}


@pytest.fixture
def run(saved, expert, tmp_path):
    """Prompts are plain text unless a test says otherwise, as the labels of `pairs` are of that."""

    def run(few, held_out=None, bare=BARE, config=(), **changes):
        settings = InfiFPOPipelineArguments(**{"source_models": [expert], "chat_prompts": False, **SHORT, **changes})
        args = InfiFPOConfig(**tiny.settings(tmp_path, max_steps=2, **dict(config)))
        bare = Dataset.from_dict({"prompt": bare})
        return run_infifpo(saved["pivot"], args, settings, few, held_out, unlabeled_dataset=bare)

    return run


def begun(tmp_path):
    return {file.stem for file in tmp_path.glob("out/_stages/*.json")}


def test_a_few_pairs_need_no_judge_and_a_stopped_run_goes_on(hf_optim, saved, expert, pairs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    pairs.rename_columns({"chosen": "good", "rejected": "bad"}).to_json(tmp_path / "few.jsonl")
    Dataset.from_list([{"prompt": "the house", "good": " sees", "bad": " a"}]).to_json(tmp_path / "test.jsonl")
    (tmp_path / "bare.txt").write_text("\n\n".join([*BARE, BARE[0], "the   house"]))
    settings = tiny.settings(tmp_path, max_steps=2, save_strategy="steps", save_steps=2, chat_prompts=False, **SHORT)
    settings |= {"model_name_or_path": saved["pivot"], "source_models": [expert]}
    settings |= {"dataset_name": "few.jsonl", "eval_dataset_name": "test.jsonl", "unlabeled_dataset_name": "bare.txt"}
    settings |= {"dataset_columns": {"chosen": "good", "rejected": "bad"}}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))

    def command(*flags):
        printed = hf_optim("infifpo_pipeline", "--config", "run.yaml", *flags)
        return re.findall(r"^Stage (\w+)$", printed, re.MULTILINE), printed

    stages, printed = command("--stages", "pair", "score")
    assert "on 48 labelled pairs" in printed and "3 of 5 unlabelled prompts" in printed
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(InfiFPOTrainer, "round_for_export", lambda trainer: sys.exit(1))
        command()
    assert [row["prompt"] for row in rows_of(tmp_path, "sample_unlabeled")] == BARE
    stages, printed = command()
    assert stages == ["train", "evaluate"] and "checkpoint-2" in printed and "preference_accuracy" in printed
    card = (tmp_path / "out" / "README.md").read_text()
    assert "| useful |" in card and "3 of the training rows had no labels" in card and "judge" not in card.lower()
    assert command()[0] == []
    (tmp_path / "bare.txt").write_text("a house")
    with pytest.raises(SystemExit, match=r"`sample_unlabeled` differs.*overwrite_output_dir"):
        command()


def test_the_judge_sees_only_the_few_and_the_warm_up_only_pairs_to_spare(run, expert, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fusion, "_CALIBRATION_PAIRS", 24)
    scorer, seen = Scorer(load(expert), tiny.tokenizer()), set()

    @torch.no_grad()
    def judge(prompts, completions, **columns):
        seen.update(prompt[0]["content"] for prompt in prompts)
        return scorer.score(prompts, [[completion] for completion in completions]).mean_logps.tolist()

    few = Dataset.from_dict({"prompt": [f"the cat {number}" for number in range(28)]})
    result = run(few, judge=judge, chat_prompts=True, sft_kwargs={"num_train_epochs": 1}, pivot_num_responses=2)
    assert result.stages == ["sample", "judge", "pair", "score", "warm_up", "sample_unlabeled", "train"]
    assert seen == set(few["prompt"]) and "on 24 labelled pairs" in capsys.readouterr().out
    record = json.loads((tmp_path / "out" / "hf_optim_run.json").read_text())
    assert record["model"].endswith("warm_up") and record["train_rows"] == 24 + len(BARE)


def test_without_a_useful_source_nothing_is_trained_or_sampled(run, saved, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(fusion, "_CALIBRATION_PAIRS", 40)
    with pytest.raises(ValueError, match=r"(?s)No source predicts.*gpt2"):
        run(pairs, source_models=[saved["gpt2"]])
    with pytest.raises(ValueError, match=r"needs \['score'\]"):
        run(pairs, source_models=[saved["gpt2"]], stages=["warm_up"])
    assert begun(tmp_path) == {"pair", "score"}


def test_a_warm_up_that_leaves_no_source_useful_ends_before_sampling(run, expert, pairs, tmp_path, monkeypatch):
    def become_the_expert(pipeline, args, rows, merge_adapter):
        for part in (load(expert), tiny.tokenizer()):
            part.save_pretrained(args.output_dir)

    monkeypatch.setattr(fusion, "_CALIBRATION_PAIRS", 40)
    monkeypatch.setattr(fusion.FusionPipeline, "fine_tune", become_the_expert)
    with pytest.raises(ValueError, match="warm_up_share=0"):
        run(pairs)
    assert not list(tmp_path.glob("cache/samples/*"))


def test_a_judge_that_gives_too_few_pairs_ends_the_run_and_unlabelled_prompts_need_no_answer(run, tmp_path):
    few = Dataset.from_dict({"prompt": [f"the cat {number}" for number in range(20)], "answer": ["4"] * 20})
    run(few, stages=["sample"], max_new_tokens=1)

    def judge(prompts, completions, **columns):
        return [place * (prompt == "the cat 0") for place, prompt in enumerate(prompts)]

    with pytest.raises(ValueError, match="at least 20 labelled pairs, and there are 1"):
        run(few, judge=judge, max_new_tokens=1)
    assert begun(tmp_path) == {"sample", "judge", "pair"}


def test_what_is_sure_to_fail_is_refused_before_any_stage(run, pairs, tmp_path):
    prompts = pairs.select_columns("prompt")
    for arguments, options, message in [
        ([pairs.take(19)], {}, "at least 20 labelled pairs, and there are 19"),
        ([prompts.select([0, 1] * 15)], {"judge": len}, "2 distinct prompts"),
        ([prompts], {}, "Set `judge`"),
        ([pairs.remove_columns("rejected")], {}, "rejected"),
        ([pairs, prompts], {}, "needs a `judge`"),
        ([pairs, pairs, pairs["prompt"][:2]], {}, "also held out"),
        ([pairs, None, ["a cat", " "]], {}, "unlabeled data: Row 1"),
        ([pairs], {"pivot_num_responses": 1}, "pivot_num_responses"),
        ([pairs], {"temperature": 0}, "temperature"),
        ([pairs], {"config": {"fusion": "max_margin"}}, "fusion"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(*arguments, **options)
    assert not begun(tmp_path)


def test_a_served_source_ranks_the_answers_on_its_server(run, expert, pairs, scored_rows):
    with serving(expert) as server:
        options = {"servers": {"expert": {"base_url": server.url, "model": "m"}}}
        run(pairs, stages=["pair", "score", "sample_unlabeled"], warm_up_share=0, **options)
        asked = len(server.seen)
        assert run(pairs, warm_up_share=0, **options).stages == ["train"]
    assert 0 < len(server.seen) - asked < len(pairs) and "expert" not in dict(scored_rows)


def test_equal_answers_merge_and_cut_ones_get_no_eos(run, saved, expert, pairs, tmp_path, monkeypatch, capsys):
    drawn = {BARE[0]: [" a", " dog", " a"], BARE[1]: [" cat"] * 3, BARE[2]: [" a", " the", " red"]}

    def sample(pipeline, models, column, problems, stage):
        rows = [{"prompt": p, "completion": c, "is_truncated": c == " dog"} for p in drawn for c in drawn[p]]
        pipeline.save(pipeline.folder(stage) / "samples.jsonl", rows)

    monkeypatch.setattr(fusion.FusionPipeline, "sample", sample)
    run(pairs, stages=["pair", "score", "sample_unlabeled"], warm_up_share=0)
    assert "2 of 3 unlabelled prompts" in capsys.readouterr().out
    rows = Dataset.from_list(rows_of(tmp_path, "sample_unlabeled"))
    assert list(rows["completions"]) == [[" a", " dog"], drawn[BARE[2]]]
    args = InfiFPOConfig(**tiny.settings(tmp_path / "other"))
    trainer = InfiFPOTrainer(
        saved["pivot"], args=args, train_dataset=pairs, unlabeled_dataset=rows, source_models=[expert]
    )
    eos = trainer.processing_class.eos_token_id
    assert [ids[-1] == eos for ids in trainer.train_dataset[len(pairs)]["completion_ids"]] == [True, False]


def test_pairs_take_the_form_of_the_unlabelled_prompts():
    rows = Dataset.from_list([{"question": "Why?", "response_a": "No.", "response_b": "So.", "winner": "b"}])
    shaped = few_labels.labelled_pairs(rows, "train", PromptArguments(instruction="Be brief."), tiny.tokenizer())
    assert few_labels.pair_columns(shaped)[0] == {
        "prompt": tiny.chat("user", "Why?\n\nBe brief."),
        "chosen": tiny.chat("assistant", "So."),
        "rejected": tiny.chat("assistant", "No."),
    }
