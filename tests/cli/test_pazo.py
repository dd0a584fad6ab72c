import json

import pytest
from datasets import Dataset
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from hf_optim.data.demo import demo_reviews
from hf_optim.data.load import load_rows
from hf_optim.data.templates import Template
from tests.processes import ROOT, demo
from tests.trainers.test_pazo import masked_model


def test_the_demo_reports_accuracy_and_leaves_a_model_with_its_card(hf_optim, saved, tmp_path):
    printed = hf_optim(
        "pazo",
        *demo("pazo"),
        "--model_name_or_path",
        saved["pivot"],
        "--max_steps",
        3,
        "--output_dir",
        tmp_path / "out",
    )
    card = ModelCard.load(tmp_path / "out" / "README.md")
    accuracy = {result.metric_type: result.metric_value for result in card.data.eval_results}["accuracy"]
    assert f"% before, {accuracy:.1%} after" in printed
    assert "forward passes only" in card.text and "| Optimizer's preconditioner | guided |" in card.text
    assert "' terrible', ' great' for the prompt\n'{sentence} It was'" in card.text and "zhao2025pazo" in card.text
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "llama"


@pytest.mark.parametrize("task", ["sst2", "rte"])
def test_the_shipped_configs_run_on_local_rows(hf_optim, saved, task, tmp_path):
    rows = [{"premise": r["sentence"], "hypothesis": "it is good", **r} for r in demo_reviews("test").select(range(8))]
    for split in ("train", "validation"):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = (ROOT / "recipes" / "configs" / f"pazo_{task}.yaml").read_text().replace(f"dataset_config: {task}\n", "")
    (tmp_path / "run.yaml").write_text(config)
    flags = "--model_name_or_path", saved["pivot"], "--dataset_name", tmp_path, "--output_dir", tmp_path / "out"
    assert "Held-out accuracy" in hf_optim("pazo", "--config", tmp_path / "run.yaml", *flags, "--max_steps", 2)


def test_a_masked_model_trains_an_adapter_on_a_table_with_its_own_template(hf_optim, tmp_path):
    for part in masked_model():
        part.save_pretrained(tmp_path / "masked")
    (tmp_path / "rows.csv").write_text("review,label\n" + "a red {house},0\na small river,1\n" * 2)
    flags = "--prompt_template", "{review} and<mask>", "--choices", " cat", " dog", "--use_peft", "--max_steps", 2
    names = "--model_name_or_path", tmp_path / "masked", "--dataset_name", tmp_path / "rows.csv"
    hf_optim("pazo", *names, *flags, "--output_dir", tmp_path / "out")
    assert ModelCard.load(tmp_path / "out" / "README.md").data.pipeline_tag == "fill-mask"


def test_templates_fill_in_columns_and_name_what_is_missing(tmp_path):
    (tmp_path / "rows.csv").write_text("premise,hypothesis,label\nIt rains {a lot} ,It is wet,1\n")
    rows = load_rows(str(tmp_path / "rows.csv"))
    expected = {"prompt": "It rains {a lot}?<mask>, It is wet", "choices": [" Yes", " No"], "label": 1}
    assert Template.named("rte", is_masked=True).apply(rows, "train")[0] == expected
    with pytest.raises(ValueError, match="--dataset_columns sentence=NAME"):
        Template.named("sst2", is_masked=False).apply(rows, "train")


@pytest.mark.parametrize(
    ("choices", "names", "labels"),
    [
        ((" bad", " good"), (), [[1, 0], ["1.0", "0"], [True, False], ["True", "false"], ["good", "bad"]]),
        ((" 1", " 2"), (), [[2, 1], ["2", "1"]]),
        ((" bad", " good"), ("negative", "positive"), [["positive", "negative"]]),
    ],
)
def test_labels_mean_the_same_in_any_file_type(choices, names, labels):
    template = Template("{text}", choices, names)
    for column in labels:
        assert template.apply(Dataset.from_dict({"text": ["a", "b"], "label": column}), "train")["label"] == [1, 0]
    with pytest.raises(ValueError, match=r"Row 0 .* `class_names`"):
        template.apply(Dataset.from_dict({"text": ["a"], "label": ["neutral"]}), "train")
