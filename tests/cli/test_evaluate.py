import json
import math
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from datasets import Dataset
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from hf_optim.reporting.harness import TASK_LISTS
from hf_optim.reporting.results import EVALUATION_NAME, Evaluation
from hf_optim.tasks import evaluate_model
from tests import tiny
from tests.formats import runs


@pytest.fixture
def trained(hf_optim, config, tmp_path):
    hf_optim("pro", "--config", config(source_models=None))
    return tmp_path / "out"


def stored(folder):
    return {(result.dataset, result.metric): result for result in Evaluation.load(folder / EVALUATION_NAME).results}


def test_before_and_after_match_plain_passes_and_reach_the_card(hf_optim, trained, saved, tmp_path):
    rows, tokenizer = tiny.pairs(12, seed=4), tiny.tokenizer()
    rows.to_json(tmp_path / "pairs.jsonl")
    (tmp_path / "a|b.txt").write_text("\n\n".join(rows["prompt"]))
    Dataset.from_dict({"question": ["a cat", "a dog"], "answer": [1, 2]}).to_csv(tmp_path / "sums.csv")
    printed = hf_optim(
        "evaluate", trained, "--preferences", tmp_path / "pairs.jsonl", "--perplexity", tmp_path / "a|b.txt"
    )
    hf_optim("evaluate", trained, "--answers", tmp_path / "sums.csv", "--max_new_tokens", 3)
    results = stored(trained)
    for when, folder in (("before", saved["pivot"]), ("after", trained)):
        model = AutoModelForCausalLM.from_pretrained(folder)
        scores = torch.tensor(
            [
                [tiny.naive_text_logp(model, tokenizer, row["prompt"], row[s]) for s in ("chosen", "rejected")]
                for row in rows
            ]
        )
        means = scores[..., 0] / scores[..., 1]
        accuracy = (means[:, 0] > means[:, 1]).float().mean().item()
        logp, size = torch.tensor([tiny.naive_text_logp(model, tokenizer, "", text) for text in rows["prompt"]]).sum(0)
        assert getattr(results["pairs.jsonl", "preference_accuracy"], when).value == pytest.approx(accuracy)
        assert getattr(results["a|b.txt", "perplexity"], when).value == pytest.approx(math.exp(-logp / size), rel=1e-4)
        assert f"{accuracy:.1%} (" in printed
    assert results["sums.csv", "mean_tokens"].after.value == 3
    card = ModelCard.load(trained / "README.md")
    indexed = {(entry.dataset_name, entry.metric_type): entry.metric_value for entry in card.data.eval_results}
    assert {key: result.after.value for key, result in results.items()}.items() < indexed.items()
    assert card.text.count("## Evaluation") == 1 and "| a\\|b.txt |" in card.text and str(tmp_path) not in card.content


def test_rows_in_memory_give_what_their_file_gives(saved, tmp_path, capsys):
    rows = tiny.pairs(4)
    rows.to_json(tmp_path / "pairs.jsonl")
    evaluation = evaluate_model(saved["pivot"], preferences=[rows, tmp_path / "pairs.jsonl", rows])
    assert [result.dataset for result in evaluation.results] == ["dataset", "pairs.jsonl", "dataset 3"]
    assert len({result.after for result in evaluation.results}) == 1
    assert (evaluation.before, evaluation.card, capsys.readouterr().out) == (None, None, "")


def test_results_last_as_long_as_their_weights(hf_optim, config, trained, tmp_path):
    hf_optim("evaluate", trained, "--preferences", tmp_path / "data")
    hf_optim("pro", "--config", config(source_models=None))
    assert "## Evaluation" in (trained / "README.md").read_text()
    hf_optim("pro", "--config", config(source_models=None, seed=1), "--overwrite_output_dir")
    assert "## Evaluation" not in (trained / "README.md").read_text() and not (trained / EVALUATION_NAME).exists()


def test_a_task_of_lm_eval_goes_into_a_foreign_card(hf_optim, saved, tmp_path, monkeypatch, caplog):
    loads, load = [], datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: loads.append(1) or load(*args, **kwargs))
    folder, rows = Path(shutil.copytree(saved["pivot"], tmp_path / "model")), tiny.pairs(10)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Mine\n")
    rows.to_json(tmp_path / "rows.jsonl")
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
    }
    task["dataset_kwargs"]["cache_dir"] = str(tmp_path / "datasets")
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "prompt", "doc_to_target": 0}
    task |= {"doc_to_choice": "{{[chosen, rejected]}}", "target_delimiter": "", "metric_list": [{"metric": "acc"}]}
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "own.yaml").write_text(yaml.safe_dump(task))
    hf_optim(
        "evaluate",
        folder,
        "--before",
        saved["qwen"],
        "--tasks",
        "own",
        "--include_path",
        tmp_path / "tasks",
        "--limit",
        8,
        "--overwrite_output_dir",
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()

    def logp(prompt, completion):
        ids = tokenizer(prompt)["input_ids"]
        return tiny.naive_logp(model, ids, tokenizer(prompt + completion)["input_ids"][len(ids) :])

    result = stored(folder)["own", "acc"]
    assert (
        result.after.value
        == sum(logp(r["prompt"], r["chosen"]) >= logp(r["prompt"], r["rejected"]) for r in rows.take(8)) / 8
    )
    assert len(loads) == 1 and "`pretrained`" not in caplog.text
    assert result.rows == 8 and result.change.value == result.after.value - result.before.value
    card = ModelCard.load(folder / "README.md")
    assert card.data.license == "mit" and "# Mine" in card.text and card.data.eval_results[0].metric_type == "acc"


def test_a_model_that_is_not_ours_and_a_strangers_file_are_left_alone(hf_optim, saved, config, tmp_path):
    folder = Path(shutil.copytree(saved["pivot"], tmp_path / "model"))
    before, command = sorted(folder.iterdir()), ("evaluate", folder, "--preferences", tmp_path / "data")
    assert "preference_accuracy" in hf_optim(*command) and sorted(folder.iterdir()) == before
    for _ in range(2):
        hf_optim(*command, "--output", tmp_path / "results.json")
    with pytest.raises(SystemExit, match="overwrite_output_dir"):
        hf_optim(*command, "--output", folder / "config.json")


def test_every_edit_of_a_card_survives(hf_optim, trained, tmp_path):
    card, command = trained / "README.md", ("evaluate", trained, "--preferences", tmp_path / "data")
    hf_optim(*command)
    edits = {
        "---\n": "# A comment\nlicense: 'mit'\n",
        "## Evaluation\n": "My reading of it.\n",
        "## Settings\n": "Mine.\n",
    }
    for place, words in edits.items():
        card.write_text(card.read_text().replace(place, place + words, 1))
    for limit in (2, 3):
        hf_optim(*command, "--limit", limit)
    assert [card.read_text().count(words) for words in (*edits.values(), "model-index")] == [1, 1, 1, 1]
    assert len(Evaluation.load(trained / EVALUATION_NAME).results) == 3 and ModelCard.load(card).data.license == "mit"


def test_results_do_not_outlast_an_edit_of_the_template(hf_optim, trained, tmp_path):
    command = "evaluate", trained, "--preferences", tmp_path / "data"
    hf_optim(*command)
    (trained / "chat_template.jinja").write_text("the " + tiny.TEMPLATE)
    hf_optim(*command, "--limit", 2)
    assert [result.rows for result in Evaluation.load(trained / EVALUATION_NAME).results] == [2]


def test_a_task_is_measured_again_when_its_rows_change(hf_optim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(runs.HERE / "model", "model")
    first = runs.tasks(hf_optim)["after"]["value"]
    shutil.rmtree("tasks")
    swapped = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in runs.PAIRS]
    monkeypatch.setattr(runs, "PAIRS", swapped)
    assert runs.tasks(hf_optim)["after"]["value"] == pytest.approx(1 - first)
    Path("tasks", "group.yaml").write_text("{group: both, task: [own], aggregate_metric_list: [{metric: acc}]}")
    assert f"{1 - first:.1%} (" in hf_optim("evaluate", "model", "--tasks", "both", "--include_path", "tasks")


def test_a_column_mapping_may_fit_only_some_of_the_data(hf_optim, saved, tmp_path, warned):
    (tmp_path / "a.csv").write_text("id,Body\n1,a cat\n")
    (tmp_path / "b.txt").write_text("a dog")
    flags = (
        "evaluate",
        saved["pivot"],
        "--no_card",
        "--dataset_columns",
        "text=body",
        "--perplexity",
        tmp_path / "b.txt",
    )
    assert hf_optim(*flags, tmp_path / "a.csv").count("perplexity") >= 2 and len(warned("does not fit")) == 1
    with pytest.raises(SystemExit, match=r"names \['body'\]"):
        hf_optim(*flags)


def test_lm_eval_has_the_shipped_tasks():
    import lm_eval

    lines = {line for file in Path(lm_eval.__file__).parent.rglob("*.yaml") for line in file.read_bytes().splitlines()}
    assert all({f"{kind}: {name}".encode() for kind in ("task", "group")} & lines for name in TASK_LISTS["infifpo"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to measure"),
        (["--answers", "data"], "no `answer`"),
        (["--perplexity", "data"], "perplexity needs"),
        (["--preferences", "data", "--limit", 0], "limit"),
        (["--preferences", "data", "--num_fewshot", 0], "num_fewshot.*`tasks`"),
        (["--preferences", "data", "--temperature", 1], "temperature.*`answers`"),
    ],
)
def test_bad_input_is_refused(hf_optim, saved, config, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        hf_optim("evaluate", saved["pivot"], *flags)


def test_version_1_opens(tmp_path):
    estimate = {"value": 0.5, "low": 0.25, "high": 0.75}
    result = {
        "dataset": "d",
        "metric": "m",
        "rows": 9,
        "is_share": True,
        "after": estimate,
        "before": None,
        "change": None,
    }
    (tmp_path / "e.json").write_text(
        json.dumps({"format_version": 1, "weights": "0", "results": [result], "by_difficulty": []})
    )
    assert Evaluation.load(tmp_path / "e.json").results[0].after == (0.5, 0.25, 0.75)
